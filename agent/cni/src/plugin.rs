//! `berth-cni`: one call from a runtime, from its variables to its exit code.

use std::{
    io::{self, Read, Write},
    time::{Duration, Instant, SystemTime},
};

use berth_proto::{
    attachment::Key,
    client::Silence,
    tombstones::{Tombstone, Tombstones},
    wire::{Attached, Code, Failure, Request},
};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::{
    call::{self, Call, Environment, MAX_CONFIG, VERSIONS},
    client, result,
};

/// How long an agent that has accepted a request may take to answer. The agent's own wait for its rules is shorter.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const DEL_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(20);

/// Returns whether the call succeeded.
pub fn main() -> bool {
    let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables = std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"CNI_"));
    let environment: Environment = variables.map(|(name, value)| (lossy(name), lossy(value))).collect();
    let mut version = VERSIONS[VERSIONS.len() - 1].to_owned();
    let (output, succeeded) = match run(&environment, &mut version) {
        Ok(output) => (output, true),
        Err(Failure { code, message }) => (Some(json!({"cniVersion": version, "code": code, "msg": message})), false),
    };
    output.is_none_or(|output| io::stdout().write_all(format!("{output}\n").as_bytes()).is_ok()) && succeeded
}

fn run(environment: &Environment, version: &mut String) -> Result<Option<Value>, Failure> {
    let Some(verb) = environment.get("CNI_COMMAND").filter(|verb| !verb.is_empty()) else {
        let release = env!("CARGO_PKG_VERSION");
        return Err(Code::ENVIRONMENT
            .because(format!("CNI_COMMAND is not set; berth-cni {release} is for a container runtime to call")));
    };
    let mut input = Vec::new();
    let read = io::stdin().take(MAX_CONFIG as u64 + 1).read_to_end(&mut input);
    read.map_err(|error| Code::IO.because(format!("cannot read the network configuration: {error}")))?;
    let config = call::decode(&input);
    if let Some(asked) =
        config.as_ref().ok().and_then(|config| config["cniVersion"].as_str()).filter(|it| (1..20).contains(&it.len()))
    {
        *version = asked.into();
    }
    if verb == "VERSION" {
        return Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS})));
    }
    let mut call = Call::parse(verb, environment, &config?)?;
    let Some(mut request) = call.request.take() else { return Ok(None) };
    if let Request::Add(add) = &mut request {
        let nanoseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        add.sandbox.attempt = format!("{nanoseconds:x}-{:x}", std::process::id());
    }
    match &request {
        Request::Add(add) => {
            let attached: Attached =
                call.ask(&request, Code::TRY_LATER, || call.bury(&add.key, &add.sandbox.attempt))?;
            return Ok(Some(result::success(version, call.previous, add, &attached)));
        }
        Request::Del { key } => match client::ask::<IgnoredAny>(&call.socket, &request, DEL_TIMEOUT) {
            Ok(answer) => answer.map(drop)?,
            Err(_) => call.bury(key, ""),
        },
        Request::Check { .. } => {
            let attached: Attached = call.ask(&request, Code::TRY_LATER, || ())?;
            call.previous.iter().try_for_each(|previous| result::compare(previous, &attached))?;
        }
        Request::Gc { .. } => _ = call.ask::<IgnoredAny>(&request, Code::TRY_LATER, || ())?,
        Request::Ready | Request::Status | Request::Details | Request::Explain(_) | Request::SyncHistory(_) => {
            _ = call.ask::<IgnoredAny>(&request, Code::UNAVAILABLE, || ())?
        }
    }
    Ok(None)
}

impl Call {
    /// Waits out a restart of the agent. `undo` runs on giving up, if the agent may have acted.
    fn ask<T: DeserializeOwned>(&self, request: &Request, code: Code, undo: impl FnOnce()) -> Result<T, Failure> {
        let deadline = Instant::now() + self.wait;
        let mut was_heard = false;
        let silence = loop {
            match client::ask(&self.socket, request, ANSWER_TIMEOUT) {
                Ok(Err(failure)) if was_heard => {
                    undo();
                    return Err(failure);
                }
                Ok(answer) => return answer,
                Err(silence) => {
                    was_heard |= matches!(silence, Silence::Lost(_));
                    if Instant::now() >= deadline {
                        break silence;
                    }
                    std::thread::sleep(RETRY);
                }
            }
        };
        if was_heard {
            undo();
        }
        Err(code.because(format!("berth's agent at {} is away ({silence}); try again later", self.socket.display())))
    }

    fn bury(&self, key: &Key, attempt: &str) {
        // Without it the agent still frees the address, once the pod's namespace has gone.
        if let Err(error) =
            Tombstones::beside(&self.socket).leave(&Tombstone { key: key.clone(), attempt: attempt.into() })
        {
            eprintln!("berth-cni: cannot record this call for the agent to clean up later: {error}");
        }
    }
}
