//! The record in a host veth's alias, from which the kernel alone can rebuild the store.
//!
//! `berth ID IFNAME ADDRESS,ADDRESS FLAGS [c=LENGTH,LENGTH] [w=NETWORK] [n=NETNS] [p=NAMESPACE/NAME]`. Readers skip
//! words and flags that they do not know. The last two are left out when they do not fit. `c` has the
//! prefix lengths of claimed addresses.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::attachment::{Attachment, Key, Network, PodRef, Sandbox};

pub const MAX_ALIAS: usize = 255;

pub fn encode(attachment: &Attachment) -> String {
    let Attachment { key, addresses, sandbox, .. } = attachment;
    let addresses: Vec<String> = addresses.iter().map(ToString::to_string).collect();
    let flags = [(true, '-'), (sandbox.opted_out, 'o'), (sandbox.shaped, 's')];
    let flags: String = flags.iter().filter_map(|(set, flag)| set.then_some(flag)).collect();
    let mut alias = format!("berth {} {} {} {flags}", key.container_id, key.ifname, addresses.join(","));
    if !attachment.claimed.is_empty() {
        let lengths: Vec<String> = attachment.claimed.iter().map(|net| net.prefix_len().to_string()).collect();
        alias = format!("{alias} c={}", lengths.join(","));
    }
    if !sandbox.network.0.is_empty() {
        alias = format!("{alias} w={}", sandbox.network.0);
    }
    let netns = (!sandbox.netns.is_empty()).then(|| format!("n={}", sandbox.netns));
    for word in netns.into_iter().chain(sandbox.pod.as_ref().map(|pod| format!("p={pod}"))) {
        if alias.len() + word.len() < MAX_ALIAS && word.bytes().all(|byte| byte.is_ascii_graphic()) {
            alias = format!("{alias} {word}");
        }
    }
    alias
}

pub fn decode(alias: &str, mtu: u32) -> Option<Attachment> {
    let mut words = alias.strip_prefix("berth ")?.split(' ');
    let key = Key { container_id: words.next()?.into(), ifname: words.next()?.into() };
    key.check().ok()?;
    let addresses: Vec<IpAddr> = words.next()?.split(',').map(|address| address.parse().ok()).collect::<Option<_>>()?;
    let flags = words.next()?;
    let mut sandbox = Sandbox { opted_out: flags.contains('o'), shaped: flags.contains('s'), ..Sandbox::default() };
    let mut claimed = Vec::new();
    for word in words {
        if let Some(lengths) = word.strip_prefix("c=") {
            let net =
                |(address, length): (&IpAddr, &str)| Some(IpNet::new(*address, length.parse().ok()?).ok()?.trunc());
            claimed = addresses.iter().zip(lengths.split(',')).map(net).collect::<Option<_>>()?;
        } else if let Some(network) = word.strip_prefix("w=") {
            sandbox.network = Network(network.into());
        } else if let Some(netns) = word.strip_prefix("n=") {
            sandbox.netns = netns.into();
        } else if let Some((namespace, name)) = word.strip_prefix("p=").and_then(|pod| pod.split_once('/')) {
            sandbox.pod = Some(PodRef { namespace: namespace.into(), name: name.into(), uid: String::new() });
        }
    }
    Some(Attachment { key, addresses, claimed, mtu, sandbox })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_first_format_is_read_and_later_additions_are_skipped() {
        let read = decode("berth c1 eth0 10.0.0.17,fd00::11 -sz n=/run/netns/a x=1 p=shop/web", 1500).unwrap();
        assert_eq!(encode(&read), "berth c1 eth0 10.0.0.17,fd00::11 -s n=/run/netns/a p=shop/web");
    }

    #[test]
    fn claimed_addresses_and_prefixes_are_recovered() {
        let alias = "berth c1 eth0 10.50.0.7,fd00:50::1 - c=32,80 p=shop/web";
        let read = decode(alias, 1500).unwrap();
        assert_eq!(read.claimed, ["10.50.0.7/32", "fd00:50::/80"].map(|net| net.parse::<IpNet>().unwrap()));
        assert_eq!(encode(&read), alias);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn identity_and_addresses_survive_whatever_else_is_too_long(
            id in "[a-z0-9]{1,160}", ifname in "[a-z0-9]{1,15}", v4: [u8; 4], v6: [u8; 16],
            netns in ".{0,300}", name in ".{0,300}", network in ".{0,40}", opted_out: bool, shaped: bool,
        ) {
            let pod = Some(PodRef { namespace: "default".into(), name, uid: String::new() });
            let attachment = Attachment {
                key: Key { container_id: id, ifname },
                addresses: vec![v4.into(), v6.into()],
                claimed: Vec::new(),
                mtu: 1450,
                sandbox: Sandbox { netns, network: Network::named(&network), pod, opted_out, shaped, attempt: String::new() },
            };
            let alias = encode(&attachment);
            prop_assert!(alias.len() <= MAX_ALIAS);
            let read = decode(&alias, 1450).unwrap();
            prop_assert_eq!((&read.key, &read.addresses), (&attachment.key, &attachment.addresses));
            prop_assert_eq!((read.sandbox.opted_out, read.sandbox.shaped), (opted_out, shaped));
            prop_assert_eq!(read.sandbox.network, attachment.sandbox.network);
            prop_assert!(read.sandbox.netns.is_empty() || read.sandbox.netns == attachment.sandbox.netns);
        }
    }
}
