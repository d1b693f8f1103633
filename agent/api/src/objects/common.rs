//! What all kinds share, and the Namespace, which needs no more than that.

use berth_proto::reason::Reason;
use kube::api::ObjectMeta;
use serde::Deserialize;

use crate::crd::FINALIZER;

/// Makes a struct with a field `metadata` stand for one of k8s-openapi's kinds.
#[macro_export]
macro_rules! slim_resource {
    ($slim:ty, $full:ty) => {
        impl k8s_openapi::Resource for $slim {
            const API_VERSION: &'static str = <$full as k8s_openapi::Resource>::API_VERSION;
            const GROUP: &'static str = <$full as k8s_openapi::Resource>::GROUP;
            const KIND: &'static str = <$full as k8s_openapi::Resource>::KIND;
            const VERSION: &'static str = <$full as k8s_openapi::Resource>::VERSION;
            const URL_PATH_SEGMENT: &'static str = <$full as k8s_openapi::Resource>::URL_PATH_SEGMENT;
            type Scope = <$full as k8s_openapi::Resource>::Scope;
        }

        impl k8s_openapi::Metadata for $slim {
            type Ty = kube::api::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}

/// Reads the parts of metadata that a stored object always has. What is missing reads as empty.
pub trait MetadataExt {
    fn name(&self) -> &str;
    fn namespace(&self) -> &str;
    fn uid(&self) -> &str;
    /// The API server keeps the versions of one kind in numeric order.
    fn version(&self) -> u64;
    fn is_deleting(&self) -> bool;
    /// Whether it has berth's finalizer.
    fn has_finalizer(&self) -> bool;
    fn label(&self, key: &str) -> Option<&str>;
    fn annotation(&self, key: &str) -> Option<&str>;
}

impl MetadataExt for ObjectMeta {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.uid.as_deref().unwrap_or_default()
    }

    fn version(&self) -> u64 {
        self.resource_version.as_ref().and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    fn has_finalizer(&self) -> bool {
        self.finalizers.iter().flatten().any(|name| name == FINALIZER)
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.labels.as_ref()?.get(key).map(String::as_str)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }
}

/// A condition of a Node or a Pod, without its times.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct ObjectCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl ObjectCondition {
    /// Whether it says that a pod has lost its attachment for good.
    pub fn says_cut_off(&self) -> bool {
        self.kind == "berth.dev/Programmed" && (self.reason == Reason::HoldLost || self.reason == Reason::LinkGone)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Namespace {
    #[serde(deserialize_with = "crate::lenient::metadata")]
    pub metadata: ObjectMeta,
}

slim_resource!(Namespace, k8s_openapi::api::core::v1::Namespace);
