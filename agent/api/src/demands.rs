//! What a pod demands of a node: the part of the scheduler's rules that needs nothing but labels and taints.

use berth_ipam::scope::{self, Scope};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    values: Vec<String>,
}

impl Requirement {
    fn holds(&self, value: Option<&str>) -> bool {
        let is_listed = self.values.iter().any(|it| Some(it.as_str()) == value);
        let numbers = || Some((value?.parse::<i64>().ok()?, self.values.first()?.parse::<i64>().ok()?));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
            "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
            _ => false,
        }
    }
}

/// An empty one matches no node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Term {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<Requirement>,
    /// The only field is the node's name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    match_fields: Vec<Requirement>,
}

/// A taint, or with an operator a toleration.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default)]
pub struct Taint {
    key: String,
    value: String,
    effect: String,
    operator: String,
}

impl Taint {
    /// None unless it keeps pods away.
    pub fn read(taint: &Value) -> Option<Self> {
        Self::deserialize(taint).ok().and_then(|taint| Self::repelling(&taint.key, &taint.value, &taint.effect))
    }

    pub(crate) fn repelling(key: &str, value: &str, effect: &str) -> Option<Self> {
        let taint = || Self { key: key.into(), value: value.into(), effect: effect.into(), operator: String::new() };
        (effect != "PreferNoSchedule").then(taint)
    }

    /// Whether it is set for a node's condition, such as not being ready.
    pub fn is_passing(&self) -> bool {
        self.key.starts_with("node.kubernetes.io/") || self.key == crate::names::AGENT_DOWN_TAINT
    }
}

/// A pod's `affinity`, of which only the required node affinity is read.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Affinity {
    node_affinity: Option<NodeAffinity>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeAffinity {
    required_during_scheduling_ignored_during_execution: Option<NodeSelector>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Option<Vec<Term>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demands {
    pub node_selector: Scope,
    /// Of its required node affinity. A node must match one, if there are any.
    terms: Vec<Term>,
    tolerations: Vec<Taint>,
}

impl Demands {
    /// `spec` is a pod's, which the API server has checked.
    pub fn read(spec: &Value) -> Self {
        fn part<T: DeserializeOwned + Default>(value: &Value) -> T {
            T::deserialize(value).unwrap_or_default()
        }
        Self::new(part(&spec["nodeSelector"]), part(&spec["affinity"]), part(&spec["tolerations"]))
    }

    pub(crate) fn new(node_selector: Scope, affinity: Affinity, tolerations: Vec<Taint>) -> Self {
        let required = affinity.node_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution);
        Self { node_selector, terms: required.and_then(|it| it.node_selector_terms).unwrap_or_default(), tolerations }
    }

    pub fn selects(&self, node: &str, labels: &Scope) -> bool {
        let matches = |term: &Term| {
            *term != Term::default()
                && term.match_expressions.iter().all(|it| it.holds(labels.get(&it.key).map(String::as_str)))
                && term.match_fields.iter().all(|it| it.holds(Some(node)))
        };
        scope::includes(labels, &self.node_selector) && (self.terms.is_empty() || self.terms.iter().any(matches))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|it| {
            (it.key.is_empty() || it.key == taint.key)
                && (it.effect.is_empty() || it.effect == taint.effect)
                && (it.operator == "Exists" || it.value == taint.value)
        })
    }

    /// Its terms, which now also demand `labels`. Kubernetes lets a gated pod gain terms only if it has none, and
    /// otherwise lets each term that is not empty grow at its end.
    pub fn narrowed(&self, labels: &Scope) -> Vec<Term> {
        let added = labels.iter().map(|(key, value)| Requirement {
            key: key.clone(),
            operator: "In".into(),
            values: vec![value.clone()],
        });
        if self.terms.is_empty() {
            return vec![Term { match_expressions: added.collect(), ..Term::default() }];
        }
        let mut terms = self.terms.clone();
        for term in terms.iter_mut().filter(|term| **term != Term::default()) {
            let new: Vec<_> = added.clone().filter(|it| !term.match_expressions.contains(it)).collect();
            term.match_expressions.extend(new);
        }
        terms
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::{btree_map, vec},
        prelude::*,
        sample::select,
    };
    use serde_json::json;

    use super::*;

    fn labels() -> impl Strategy<Value = Scope> {
        btree_map(select(&["a", "b"]).prop_map_into(), select(&["1", "2"]).prop_map_into(), 0..3)
    }

    fn term() -> impl Strategy<Value = Term> {
        let operators = select(&["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]);
        let requirement = (select(&["a", "b"]), operators, select(&["1", "2"])).prop_map(|(key, operator, value)| {
            Requirement { key: key.into(), operator: operator.into(), values: vec![value.into()] }
        });
        vec(requirement, 0..3).prop_map(|match_expressions| Term { match_expressions, ..Term::default() })
    }

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn narrowing_keeps_exactly_the_nodes_that_matched_and_have_the_labels(
            terms in vec(term(), 0..3),
            wanted in labels().prop_filter("something to add", |it| !it.is_empty()),
            node in labels(),
        ) {
            let before = Demands { terms, ..Demands::default() };
            let after = Demands { terms: before.narrowed(&wanted), ..Demands::default() };
            prop_assert_eq!(after.selects("n", &node), before.selects("n", &node) && scope::includes(&node, &wanted));
            for (old, new) in before.terms.iter().zip(&after.terms) {
                prop_assert!(new.match_expressions.starts_with(&old.match_expressions));
            }
        }
    }

    #[test]
    fn a_toleration_matches_by_key_effect_and_value() {
        let taint = Taint::read(&json!({"key": "k", "value": "v", "effect": "NoSchedule"})).unwrap();
        for (toleration, expected) in [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "k", "value": "v"}), true),
            (json!({"key": "k", "value": "w"}), false),
            (json!({"key": "other", "operator": "Exists"}), false),
            (json!({"key": "k", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}), false),
        ] {
            assert_eq!(
                Demands::read(&json!({"tolerations": [toleration]})).tolerates(&taint),
                expected,
                "{toleration}"
            );
        }
    }
}
