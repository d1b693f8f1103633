//! Labels, and the selectors that match them.

use std::collections::BTreeMap;

/// One string of `key=value` pairs, since a node may hold the labels of every pod in the cluster. The API server
/// allows neither `=` nor `,` in a label.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Box<str>);

impl Labels {
    pub fn new(labels: Option<&BTreeMap<String, String>>) -> Self {
        let pairs = labels.into_iter().flatten().map(|(key, value)| format!("{key}={value}"));
        Self(pairs.collect::<Vec<_>>().join(",").into())
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
}

/// Tests of labels, all of which must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector(pub Vec<(String, Test)>);

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(key, test)| {
            let value = labels.get(key);
            let is_among = |values: &[String]| value.is_some_and(|value| values.iter().any(|it| it == value));
            match test {
                Test::In(values) => is_among(values),
                Test::NotIn(values) => !is_among(values),
                Test::Exists => value.is_some(),
                Test::DoesNotExist => value.is_none(),
            }
        })
    }

    pub fn matches_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it asks for a label's value, and so is likely to match few objects.
    pub fn is_narrow(&self) -> bool {
        self.0.iter().any(|(_, test)| matches!(test, Test::In(_)))
    }
}
