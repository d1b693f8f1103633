//! The custom resources whose status has conditions, which take a reason as text.

use std::borrow::Cow;

use berth_api::crd::{self as today, Address, Holder, OwnerPod};
use berth_ipam::scope::Scope;
use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    CustomResourceExt, Resource,
    api::{ApiResource, ObjectMeta},
    core::object::{HasSpec, HasStatus},
};
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::compat::{
    convert::{copy, maybe},
    model::condition::{Conditions, PROGRAMMED, State},
};

/// Functions of a trait that take no `self`, and only call those of today's type.
macro_rules! as_today {
    ($today:ident: $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        $(fn $name($($argument: $type),*) -> $output { today::$today::$name($($argument),*) })*
    };
}

macro_rules! json_as_today {
    ($name:ident) => {
        serde_as!($name = today::$name);

        impl JsonSchema for $name {
            as_today! {
                $name:
                fn schema_name() -> Cow<'static, str>;
                fn json_schema(generator: &mut SchemaGenerator) -> Schema;
            }
        }
    };
}

/// All that kube's derive gives a custom resource.
macro_rules! old_resource {
    ($name:ident, $spec:ident, $status:ident { $($fields:tt)* }) => {
        old_struct! {
            #[derive(Clone, Debug, Default, PartialEq)]
            $status = today::$status { $($fields)* }
        }
        old_struct! {
            #[derive(Clone, Debug, PartialEq)]
            $name = today::$name { metadata: ObjectMeta, spec: today::$spec, status: Option<$status> => maybe }
        }
        json_as_today!($status);
        json_as_today!($name);

        impl $name {
            pub fn new(name: &str, spec: today::$spec) -> Self {
                today::$name::new(name, spec).into()
            }
        }

        impl Resource for $name {
            type DynamicType = ();
            type Scope = <today::$name as Resource>::Scope;

            as_today! {
                $name:
                fn kind(unit: &()) -> Cow<'_, str>;
                fn group(unit: &()) -> Cow<'_, str>;
                fn version(unit: &()) -> Cow<'_, str>;
                fn plural(unit: &()) -> Cow<'_, str>;
            }

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }

        impl CustomResourceExt for $name {
            as_today! {
                $name:
                fn crd() -> CustomResourceDefinition;
                fn crd_name() -> &'static str;
                fn api_resource() -> ApiResource;
                fn shortnames() -> &'static [&'static str];
            }
        }

        impl HasSpec for $name {
            type Spec = today::$spec;

            fn spec(&self) -> &Self::Spec {
                &self.spec
            }

            fn spec_mut(&mut self) -> &mut Self::Spec {
                &mut self.spec
            }
        }

        impl HasStatus for $name {
            type Status = $status;

            fn status(&self) -> Option<&$status> {
                self.status.as_ref()
            }

            fn status_mut(&mut self) -> &mut Option<$status> {
                &mut self.status
            }
        }
    };
}

old_resource!(IPClaim, IPClaimSpec, IPClaimStatus {
    address: Option<Address>,
    allocation: Option<String>,
    class_name: Option<String>,
    pool: Option<String>,
    pool_prefix_length: Option<u8>,
    scope: Scope,
    node_selector: Scope,
    shared: bool,
    masquerade: Option<bool>,
    announce: bool,
    holder: Option<Holder>,
    conditions: Conditions,
});

impl IPClaim {
    pub fn address(&self) -> Option<Address> {
        self.status.as_ref()?.address
    }

    pub fn holder(&self) -> Option<&Holder> {
        self.status.as_ref()?.holder.as_ref()
    }
}

impl IPClaimStatus {
    pub fn masquerades(&self) -> bool {
        today::IPClaimStatus::masquerades(&copy(self))
    }

    pub fn clear_holder(&mut self, reason: &'static str, message: impl Into<String>, now: Timestamp) {
        self.holder = None;
        self.conditions.set(PROGRAMMED, &State::no(reason, message), now);
    }
}

old_resource!(
    IPClass,
    IPClassSpec,
    IPClassStatus { pools: u32, fullest_scope: Scope, used: String, capacity: String, conditions: Conditions }
);

impl IPClass {
    pub fn is_for_node_blocks(&self) -> bool {
        today::IPClass::is_for_node_blocks(&copy(self))
    }
}

old_resource!(IPPool, IPPoolSpec, IPPoolStatus {
    allocation_length: Option<u8>,
    unique_within: Vec<String>,
    used: String,
    capacity: String,
    remaining: Vec<String>,
    resting: Vec<Address>,
    conditions: Conditions,
});

old_resource!(IPAMClaim, IPAMClaimSpec, IPAMClaimStatus {
    ips: Vec<String>,
    owner_pod: Option<OwnerPod>,
    conditions: Conditions,
});

impl IPAMClaim {
    pub fn ips(&self) -> impl Iterator<Item = IpNet> {
        today::IPAMClaim::ips(&copy(self)).collect::<Vec<_>>().into_iter()
    }

    pub fn backing_claims(&self) -> Vec<String> {
        today::IPAMClaim::backing_claims(&copy(self))
    }
}
