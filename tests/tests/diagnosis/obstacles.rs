//! Planted faults on the packets' way. Each is seen in real traffic, named, and where the cure is a command, cured by it.

use std::io::ErrorKind;

use berth_tests::lab::{Family, Node, binary, wait_for};
use berth_tests::masquerade::{Mode, Site};

use crate::support::{assert_cut_off, command_in, doctor, explain, iptables, name, refusal};

#[test]
fn a_forward_chain_that_drops_by_default() {
    let site = Site::new(Mode::Full);
    let Site { node, pod, .. } = &site;
    let docker = |program| {
        format!(
            "{program} -P FORWARD DROP; {program} -A FORWARD -o docker0 -m conntrack --ctstate ESTABLISHED -j ACCEPT; {program} -A FORWARD -i docker0 ! -o docker0 -j ACCEPT"
        )
    };
    let wall = "nft 'table inet wall { chain gate { type filter hook forward priority 0; policy drop; }; }'";
    for (family, plant, chain) in [
        (Family::V4, docker("iptables-nft"), "FORWARD of iptables-nft"),
        (Family::V6, docker("ip6tables-legacy"), "FORWARD of ip6tables-legacy"),
        (Family::V6, wall.into(), "inet wall gate"),
    ] {
        iptables(node, &plant);
        assert_cut_off(pod, &node.outside, family.exempt());
        let answer = explain(node, name(pod), family.exempt());
        let step = answer.is("outcome", "Dropped").step("firewall", chain);
        assert_eq!(command_in(doctor(node).only("fault", "firewall", chain)), command_in(step));

        iptables(node, command_in(step));
        explain(node, name(pod), family.exempt()).is("outcome", "Forwarded").holds(pod, &node.outside, family.exempt());
        wait_for("the agent to drop its notice", || doctor(node).findings().is_empty());
    }
}

#[test]
fn a_rule_that_drops_one_destination_its_replies_or_one_port() {
    let Site { node, pod, agent: _, .. } = &Site::new(Mode::Full);
    for family in Family::BOTH {
        let (ip, target) = (family.nft(), family.exempt());
        let plant = |rule: String| {
            node.nft(&format!(
                "table inet wall; delete table inet wall
                 table inet wall {{ chain deny {{ {rule}; }}; chain gate {{ type filter hook forward priority 0; jump deny; }}; }}"
            ));
            explain(node, name(pod), target)
        };
        plant(format!("{ip} daddr {target} counter drop"))
            .is("outcome", "Dropped")
            .says("firewall", "inet wall deny drops it");
        assert_cut_off(pod, &node.outside, target);
        explain(node, name(pod), family.masqueraded()).is("outcome", "Forwarded").holds(
            pod,
            &node.outside,
            family.masqueraded(),
        );

        plant(format!("{ip} saddr {target} drop")).is("outcome", "Dropped").says("firewall", "drops the replies");
        assert_cut_off(pod, &node.outside, target);
        plant(format!("{ip} daddr {target} tcp dport 25 drop")).is("outcome", "MayBeDropped").holds(
            pod,
            &node.outside,
            target,
        );
        plant(format!("{ip} saddr {} reject", node.block(family)));
        doctor(node).only("fault", "firewall", "a rule in the nftables chain inet wall deny");
    }
}

#[test]
fn an_old_masquerade_chain() {
    let Site { node, pod, agent, .. } = &Site::new(Mode::Full);
    for (family, program) in [(Family::V4, "iptables-legacy"), (Family::V6, "ip6tables-nft")] {
        let nat = format!("{program} -t nat");
        iptables(
            node,
            &format!(
                "{nat} -N IP-MASQ-AGENT; {nat} -A IP-MASQ-AGENT -j MASQUERADE
                 {nat} -A POSTROUTING -m addrtype ! --dst-type LOCAL -j IP-MASQ-AGENT"
            ),
        );
        (explain(node, name(pod), family.exempt()).holds(pod, &node.outside, family.exempt()))
            .is("source", &node.ip(family).to_string())
            .says("rule", &format!("IP-MASQ-AGENT of {program} masquerades it"))
            .says("rule", "berth retire-chain");
        let report = doctor(node);
        let cure = command_in(report.only("fault", "masquerade", "IP-MASQ-AGENT"));
        iptables(node, &cure.replacen("berth", &binary("berth").to_string_lossy(), 1));
        agent.wait_condition("Programmed", "True", "InSync");
        wait_for("the agent to drop its notice", || doctor(node).findings().is_empty());
    }
}

#[test]
fn another_plugins_masquerade_rule() {
    let Site { node, pod, agent: _, .. } = &Site::new(Mode::Full);
    let (nat, target) = ("iptables-nft -t nat", Family::V4.exempt());
    // kube-proxy's and Docker's rules do not touch these packets.
    iptables(
        node,
        &format!(
            "{nat} -N KUBE-POSTROUTING; {nat} -A POSTROUTING -j KUBE-POSTROUTING
             {nat} -A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN; {nat} -A KUBE-POSTROUTING -j MASQUERADE
             {nat} -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE"
        ),
    );
    doctor(node).assert_healthy();
    explain(node, name(pod), target).holds(pod, &node.outside, target);

    iptables(node, &format!("{nat} -A POSTROUTING -s 10.244.0.0/16 ! -o cni0 -j MASQUERADE"));
    explain(node, name(pod), target)
        .holds(pod, &node.outside, target)
        .says("rule", "POSTROUTING of iptables-nft masquerades it");
    assert!(node.sh(command_in(doctor(node).only("fault", "masquerade", "10.99.0.1"))).contains("10.244.0.0/16"));
}

#[test]
fn a_missing_route_a_blackhole_and_a_missing_family() {
    let Site { node, pod, agent: _, .. } = &Site::new(Mode::Full);
    for family in Family::BOTH {
        let (ip, target) = (family.pick("ip", "ip -6"), family.exempt());
        node.sh(&format!("{ip} route add blackhole {target}"));
        assert_cut_off(pod, &node.outside, target);
        node.sh(command_in(
            explain(node, name(pod), target).is("outcome", "Unreachable").step("route", "another program's route"),
        ));
        explain(node, name(pod), target).holds(pod, &node.outside, target);

        node.sh(&format!("{ip} route del default"));
        explain(node, name(pod), target).is("outcome", "Unreachable").says("route", "the node has no route");
        assert_eq!(refusal(pod, target), ErrorKind::NetworkUnreachable);
    }
    let node = Node::new();
    let _agent = node.agent().blocks(&["10.244.1.0/24"]).start();
    let pod = node.add_pod();
    explain(&node, name(&pod), Family::V6.exempt()).is("outcome", "Unreachable").says("sender", "has no IPv6 address");
    assert_cut_off(&pod, &node.outside, Family::V6.exempt());
}

#[test]
fn a_dead_agent_and_the_damage_that_it_does_not_mend() {
    let mut site = Site::new(Mode::Full);
    site.agent.kill();
    let Site { node, pod, .. } = &site;
    doctor(node).only("fault", "agent", "does not answer");
    for family in Family::BOTH {
        for target in [family.exempt(), family.masqueraded()] {
            explain(node, name(pod), target).holds(pod, &node.outside, target).says("agent", "from the kernel alone");
        }
        node.set_sysctl(family.pick("ipv4/ip_forward", "ipv6/conf/all/forwarding"), "0");
        assert_cut_off(pod, &node.outside, family.exempt());
        let sysctl = family.pick("net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding");
        explain(node, name(pod), family.exempt()).is("outcome", "Dropped").says("route", sysctl);
        node.sh(command_in(doctor(node).names("fault", "forwarding", sysctl)));
    }

    node.nft("flush ruleset");
    doctor(node).names("fault", "rules", "is missing");
    for family in Family::BOTH {
        let target = family.masqueraded();
        (explain(node, name(pod), target).holds(pod, &node.outside, target).is("source", &pod.ip(family).to_string()))
            .says("rule", "rules are missing");
        node.sh(&format!("ip route del {}", pod.ip(family)));
        explain(node, name(pod), target).is("outcome", "Dropped").says("sender", "does not route");
        assert_cut_off(pod, &node.outside, target);
    }
}
