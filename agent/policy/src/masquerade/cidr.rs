//! Ranges and addresses as Go's `net.ParseCIDR` reads them, with a remedy for each way to get one wrong.

use std::net::IpAddr;

use ipnet::IpNet;

use super::policy::Options;

/// Reads an aligned range. An error is the rest of a sentence that starts with the quoted text.
pub(super) fn range(text: &str, options: &Options) -> Result<IpNet, String> {
    let net = written_range(text).ok_or_else(|| diagnose(text))?;
    if net != net.trunc() {
        let host = IpNet::from(net.addr());
        return Err(format!("has host bits set; write {} for the range or {host} for the one address", net.trunc()));
    }
    // Go takes an IPv4-mapped range for IPv4. Being aligned, its prefix is at least 96 bits.
    let net = match net.addr().to_canonical() {
        address if address == net.addr() => net,
        _ if net.prefix_len() == 96 => {
            return Err("would stand for every IPv4 address; remove it, or write 0.0.0.0/0".into());
        }
        address => IpNet::new_assert(address, net.prefix_len() - 96),
    };
    check_family(net.addr(), options)?;
    Ok(net)
}

/// Whether a valid range is spelt in a way that Go accepts and iptables then refuses or reads otherwise.
pub(super) fn is_misleading(text: &str, net: IpNet) -> bool {
    text.rsplit_once('/').is_some_and(|(_, prefix)| prefix != net.prefix_len().to_string())
}

/// Reads an address that replies can come back to.
pub(super) fn source_address(text: &str, options: &Options) -> Result<IpAddr, String> {
    let address = text.parse::<IpAddr>().map_err(|_| match written_range(text) {
        Some(net) => format!("is a range; write one address, such as {}", net.addr()),
        None => "is not an IP address; write one like 192.0.2.7".to_owned(),
    })?;
    let address = address.to_canonical();
    if address.is_unspecified() || address.is_loopback() || address.is_multicast() || address == IpAddr::from([255; 4])
    {
        return Err("cannot be a packet's source; write an address that is routed to this node".into());
    }
    check_family(address, options)?;
    Ok(address)
}

fn check_family(address: IpAddr, options: &Options) -> Result<(), String> {
    if address.is_ipv6() && !options.ipv6 {
        return Err("is IPv6, which is not enabled; remove it, or pass --enable-ipv6".into());
    }
    Ok(())
}

fn written_range(text: &str) -> Option<IpNet> {
    let (address, prefix) = text.split_once('/')?;
    let prefix = prefix.parse().ok().filter(|_| !prefix.starts_with('+'))?;
    IpNet::new(address.parse().ok()?, prefix).ok()
}

fn diagnose(text: &str) -> String {
    if let Ok(address) = text.parse::<IpAddr>() {
        return format!("has no prefix length; write {}", IpNet::from(address));
    }
    let words = text.split(|c: char| !c.is_ascii_graphic() || ",;'\"".contains(c));
    let mut ranges = words.filter_map(written_range);
    match (ranges.next(), ranges.next()) {
        (Some(_), Some(_)) => return "holds several ranges; put each on a line of its own, after \"- \"".into(),
        (Some(net), None) => return format!("has stray characters; write {}", net.trunc()),
        _ => {}
    }
    let (address, prefix) = text.split_once('/').unwrap_or((text, ""));
    if let Ok(address) = address.parse::<IpAddr>() {
        return match prefix.parse().ok().and_then(|mask| IpNet::with_netmask(address, mask).ok()) {
            Some(net) => format!("has a netmask in place of a prefix length; write {}", net.trunc()),
            None => format!("has a bad prefix length; write one from 0 to {}", IpNet::from(address).max_prefix_len()),
        };
    }
    let octets: Option<Vec<u32>> = address.splitn(5, '.').map(|octet| octet.parse().ok()).collect();
    match octets.as_deref() {
        Some(octets @ [_, _, _, _]) if octets.iter().any(|&octet| octet > 255) => {
            "has an octet over 255; correct the address".into()
        }
        Some([a, b, c, d]) if let Ok(prefix) = prefix.parse::<u8>() => {
            format!("has a leading zero, which could mean octal; write {a}.{b}.{c}.{d}/{prefix} if it does not")
        }
        _ => "is not a CIDR range; write one like 10.0.0.0/8 or fd00::/8".into(),
    }
}
