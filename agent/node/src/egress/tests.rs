use std::{collections::BTreeMap, sync::Arc, time::Instant};

use berth_api::watch::Name;
use berth_dataplane::nft::EgressRules;
use berth_ipam::Ledger;
use berth_policy::{
    egress::{Action, Coverage, Destinations, Outcome, Policy, Source},
    network::{Labels, Selector, Test},
};
use berth_proto::{
    attachment::{Key, PodRef, Sandbox},
    wire::Add,
};

use super::{
    Egress, EgressAtBoot,
    messages::{EgressEvent, KnownPolicy, LabelledPod},
};
use crate::state::{context::Context, effect::Effect};

fn labels(value: &str) -> Labels {
    Labels::new(Some(&[("name".into(), value.into())].into()))
}

fn add(namespace: &str) -> Add {
    let pod = Some(PodRef { namespace: namespace.into(), name: "api".into(), uid: "uid".into() });
    let (key, sandbox) =
        (Key { container_id: namespace.into(), ifname: "eth0".into() }, Sandbox { pod, ..Sandbox::default() });
    Add { key, sandbox, requested: Vec::new(), names_claims: false, lacks_annotations: false }
}

struct Rig(Egress, Context);

impl Rig {
    fn boot(coverage: Option<Coverage>) -> Self {
        let mut cx = Context::new(Ledger::restore(&[]), Instant::now());
        Self(Egress::start(Some(EgressAtBoot { coverage: coverage.map(Arc::new), has_rules: true }), &mut cx), cx)
    }

    /// With a policy for the pods named `api` in `pay`, and no Pod yet.
    fn informed() -> Self {
        let named = |value: &str| Selector(vec![("name".into(), Test::In(vec![value.into()]))]);
        let (sources, destinations) =
            (vec![Source { namespaces: named("pay"), pods: named("api") }], Destinations::new(None, []).into());
        let policy = KnownPolicy {
            uid: "uid".into(),
            generation: 1,
            policy: Policy { priority: 0, sources, destinations, action: Action::Masquerade },
        };
        let mut rig = Self::boot(None);
        rig.see(EgressEvent::Policies(BTreeMap::from([("hide".into(), policy)]).into()));
        rig.see(EgressEvent::Namespaces(Some(BTreeMap::from(["pay", "web"].map(|it| (it.into(), labels(it)))).into())));
        assert_eq!(rig.write(), None, "the last agent's rules stay until all three lists have come");
        rig.see(EgressEvent::Pods(BTreeMap::new().into()));
        assert_eq!(rig.write(), Some(Vec::new()));
        rig
    }

    fn see(&mut self, event: EgressEvent) {
        self.0.handle(event, &mut self.1);
    }

    fn see_pod(&mut self, uid: Option<&str>) {
        self.see(EgressEvent::Pod(
            Name::new("pay", "api"),
            uid.map(|uid| LabelledPod { uid: uid.into(), labels: labels("api") }),
        ));
    }

    fn admits(&mut self, namespace: &str) -> bool {
        self.0.admit(&add(namespace), &mut self.1).is_ok()
    }

    /// Lets the kernel take the last update, if there is one, and returns what each selected pod then gets.
    fn write(&mut self) -> Option<Vec<Outcome>> {
        let update = |it| if let Effect::EgressRules { ticket, rules, .. } = it { Some((ticket, rules)) } else { None };
        let (ticket, rules): (_, Option<Arc<EgressRules>>) =
            self.1.take_effects().into_iter().rev().find_map(update)?;
        self.0.see_written(ticket, &mut self.1);
        Some(rules.iter().flat_map(|it| it.pods.values()).map(|plan| plan.0[0].outcomes[0]).collect())
    }
}

#[test]
fn an_add_waits_for_its_own_pod_and_then_for_the_kernel() {
    let mut rig = Rig::informed();
    assert!(rig.admits("web") && rig.write().is_none(), "a pod that no policy could select costs no transaction");
    assert!(!rig.admits("new") && !rig.admits("pay"));
    rig.0.forget(&add("new").key, &mut rig.1);
    rig.see_pod(Some("an earlier pod of the same name"));
    assert_eq!(rig.write(), Some(vec![Outcome::PodUnknown]));
    assert!(!rig.admits("pay"));
    rig.see_pod(Some("uid"));
    assert!(!rig.admits("pay"));
    assert_eq!(rig.write(), Some(vec![Outcome::Masquerade]));
    assert!(rig.admits("pay"));

    rig.see_pod(None);
    assert_eq!(rig.write(), None, "a pod keeps its plan when its Pod object goes first");
    rig.0.forget(&add("pay").key, &mut rig.1);
    assert_eq!(rig.write(), Some(Vec::new()));
}

#[test]
fn a_refusal_lets_pods_start_only_if_there_were_no_policies() {
    let but_web = Coverage::AllNamespacesBut(["web".into()].into());
    for (stored, before, after) in
        [(None, false, true), (Some(Coverage::Nowhere), true, true), (Some(but_web), false, false)]
    {
        let mut rig = Rig::boot(stored);
        assert_eq!(rig.admits("pay"), before);
        rig.see(EgressEvent::Forbidden(true));
        assert_eq!((rig.admits("pay"), rig.admits("web"), rig.write().is_some()), (after, true, after));
    }
}
