//! What the runtime asks, from its variables and the network configuration. Pure.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use berth_proto::{
    annotations::{Annotations, addresses, invalid},
    attachment::{Key, Network, PodRef, Sandbox},
    clip,
    wire::{Add, Code, DEFAULT_SOCKET, Failure, Request},
};
use serde_json::{Map, Value};

pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
pub const MAX_CONFIG: usize = 1 << 20;
const MAX_WAIT: f64 = 120.0;

/// The `CNI_*` variables.
pub type Environment = BTreeMap<String, String>;

#[derive(Debug)]
pub struct Call {
    pub socket: PathBuf,
    pub wait: Duration,
    pub previous: Option<Map<String, Value>>,
    /// None when there is nothing to ask the agent.
    pub request: Option<Request>,
}

pub fn decode(config: &[u8]) -> Result<Value, Failure> {
    if config.len() > MAX_CONFIG {
        return Err(Code::DECODING.because("the network configuration is over the limit of 1 MiB"));
    }
    let config = config.strip_prefix("\u{feff}".as_bytes()).unwrap_or(config);
    match serde_json::from_slice(config) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(Code::DECODING.because("the network configuration is not a JSON object")),
        Err(error) => Err(Code::DECODING.because(format!("the network configuration is not JSON: {error}"))),
    }
}

/// containerd 1.6 capitalises keys, and Go's own decoder ignores case. Null counts as absent.
fn field<'a>(value: &'a Value, path: &[&str]) -> Option<&'a Value> {
    let child = |value: &'a Value, name: &&str| {
        let object = value.as_object()?;
        object.get(*name).or_else(|| object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|it| it.1))
    };
    path.iter().try_fold(value, child).filter(|value| !value.is_null())
}

impl Call {
    pub fn parse(verb: &str, environment: &Environment, config: &Value) -> Result<Self, Failure> {
        let since = match verb {
            "ADD" | "DEL" => "0.3.0",
            "CHECK" => "0.4.0",
            "STATUS" | "GC" => "1.1.0",
            _ => return Err(Code::ENVIRONMENT.because(format!("CNI_COMMAND {:?} is unknown", clip(verb, 40)))),
        };
        let version = config["cniVersion"].as_str().unwrap_or_default();
        if !VERSIONS.contains(&version) {
            let known = VERSIONS.join(", ");
            return Err(Code::VERSION.because(format!("cniVersion {:?} is not one of {known}", clip(version, 40))));
        }
        if version < since {
            return Err(Code::VERSION.because(format!("{verb} needs cniVersion {since} or later, not {version}")));
        }
        let socket = match field(config, &["socket"]) {
            None => DEFAULT_SOCKET,
            Some(value) => value
                .as_str()
                .filter(|it| it.starts_with('/'))
                .ok_or_else(|| invalid("socket", value, "an absolute path"))?,
        };
        let wait = field(config, &["waitSeconds"]).map_or(Ok(5.0), |value| {
            let seconds = value.as_f64().filter(|seconds| (0.0..=MAX_WAIT).contains(seconds));
            seconds.ok_or_else(|| invalid("waitSeconds", value, "a number from 0 to 120"))
        })?;
        let previous = match field(config, &["prevResult"]).filter(|_| verb != "DEL") {
            None => None,
            Some(value) => Some(value.as_object().ok_or_else(|| invalid("prevResult", value, "an object"))?.clone()),
        };
        let request = match verb {
            "ADD" => Some(Request::Add(add(environment, config)?)),
            "CHECK" => Some(Request::Check { key: key(environment)? }),
            // What ADD would refuse was never attached, and DEL must succeed for it.
            "DEL" => {
                required(environment, "CNI_CONTAINERID").and(required(environment, "CNI_IFNAME"))?;
                key(environment).ok().map(|key| Request::Del { key })
            }
            "GC" => valid_attachments(config)?.map(|valid| Request::Gc { valid, network: network(config) }),
            _ => Some(Request::Ready),
        };
        Ok(Self { socket: socket.into(), wait: Duration::from_secs_f64(wait), previous, request })
    }
}

fn required<'a>(environment: &'a Environment, name: &str) -> Result<&'a str, Failure> {
    let value = environment.get(name).filter(|value| !value.is_empty());
    value.map(String::as_str).ok_or_else(|| Code::ENVIRONMENT.because(format!("{name} is not set")))
}

fn key(environment: &Environment) -> Result<Key, Failure> {
    let container_id = required(environment, "CNI_CONTAINERID")?.into();
    let key = Key { container_id, ifname: required(environment, "CNI_IFNAME")?.into() };
    key.check().map(|()| key).map_err(|why| Code::ENVIRONMENT.because(why))
}

/// None when the runtime gave no list, which says nothing of what is stale. Null is an empty list.
fn valid_attachments(config: &Value) -> Result<Option<Vec<Key>>, Failure> {
    // The first libcni with GC used the shorter name.
    let Some(list) = ["cni.dev/valid-attachments", "cni.dev/attachments"].iter().find_map(|name| config.get(name))
    else {
        return Ok(None);
    };
    let valid: Option<Vec<Key>> = serde_json::from_value(list.clone())
        .map_err(|_| invalid("cni.dev/valid-attachments", list, "a list of {containerID, ifname}"))?;
    Ok(Some(valid.unwrap_or_default()))
}

fn add(environment: &Environment, config: &Value) -> Result<Add, Failure> {
    let key = key(environment)?;
    let netns = required(environment, "CNI_NETNS")?.to_owned();
    let mut arguments = BTreeMap::new();
    for pair in environment.get("CNI_ARGS").into_iter().flat_map(|all| all.split(';')).filter(|pair| !pair.is_empty()) {
        let not_a_pair = || Code::ENVIRONMENT.because(format!("{:?} in CNI_ARGS is not KEY=VALUE", clip(pair, 80)));
        let (name, value) = pair.split_once('=').ok_or_else(not_a_pair)?;
        arguments.insert(name, value);
    }
    let argument = |name| {
        arguments.get(name).map(|value| clip(value, 253).replace(char::is_control, " ")).filter(|it| !it.is_empty())
    };
    let uid = argument("K8S_POD_UID").unwrap_or_default();
    let pod = argument("K8S_POD_NAMESPACE").zip(argument("K8S_POD_NAME")).map(|(namespace, name)| PodRef {
        namespace,
        name,
        uid,
    });

    let from_arguments = arguments.get("IP").map(|list| Value::from(*list));
    let sources = [
        ("runtimeConfig.ips", field(config, &["runtimeConfig", "ips"])),
        ("args.cni.ips", field(config, &["args", "cni", "ips"])),
        ("IP in CNI_ARGS", from_arguments.as_ref()),
    ];
    let mut requested = Vec::new();
    for (source, value) in sources {
        if let Some(value) = value.filter(|_| requested.is_empty()) {
            requested = addresses(source, value)?;
        }
    }
    let rate = |name| field(config, &["runtimeConfig", "bandwidth", name]).and_then(Value::as_f64).unwrap_or(0.0);
    let shaped = rate("ingressRate") > 0.0 || rate("egressRate") > 0.0;
    let sandbox = Sandbox { netns, pod, shaped, network: network(config), ..Sandbox::default() };
    let annotations = field(config, &["runtimeConfig", "io.kubernetes.cri.pod-annotations"]);
    let mut add = Add { key, sandbox, requested, names_claims: false, lacks_annotations: annotations.is_none() };
    annotations.map(Annotations::from_json).unwrap_or_default().apply(&mut add)?;
    Ok(add)
}

fn network(config: &Value) -> Network {
    field(config, &["name"]).and_then(Value::as_str).map(Network::named).unwrap_or_default()
}
