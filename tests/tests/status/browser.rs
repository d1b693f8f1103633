//! Headless Chromium in a network namespace, driven over its DevTools pipe.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use berth_tests::lab::{Netns, PATIENCE, Run, Scratch, spawn_tied, wait_for};
use serde_json::{Value, json};

/// Namespaces need root, and as root Chromium starts only without its sandbox.
const FLAGS: &str = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --disable-dev-shm-usage --disable-crash-reporter \
    --no-proxy-server --hide-scrollbars --remote-debugging-pipe";

pub struct Browser {
    child: Child,
    messages: Receiver<Value>,
    session: Option<String>,
    serial: u64,
    /// All that Chromium has said unasked.
    pub events: Vec<Value>,
    folder: Scratch,
}

impl Browser {
    pub fn start(netns: &Netns) -> Self {
        let folder = Scratch::new();
        let mut command = netns.command("sh");
        command.args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >&2"#, "sh"]).args(FLAGS.split_whitespace());
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        command.arg(format!("--user-data-dir={}", folder.display())).env("HOME", &*folder);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(folder.join("log")).unwrap());
        let mut child = spawn_tied(command);
        let (output, (sender, messages)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        thread::spawn(move || {
            output.split(0).map_while(Result::ok).try_for_each(|it| sender.send(serde_json::from_slice(&it).ok()?).ok())
        });
        let mut browser = Self { child, messages, session: None, serial: 0, events: Vec::new(), folder };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let session = browser.call("Target.attachToTarget", json!({"targetId": target["targetId"], "flatten": true}));
        browser.session = session["sessionId"].as_str().map(String::from);
        for domain in ["Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Emulation.setFocusEmulationEnabled", json!({"enabled": true}));
        browser.resize(1200);
        browser
    }

    #[track_caller]
    fn call(&mut self, method: &str, params: Value) -> Value {
        self.serial += 1;
        let mut request = json!({"id": self.serial, "method": method, "params": params});
        self.session.iter().for_each(|session| request["sessionId"] = session.as_str().into());
        // If Chromium has gone, the wait below says why.
        _ = self.child.stdin.as_ref().unwrap().write_all(format!("{request}\0").as_bytes());
        loop {
            let Ok(message) = self.messages.recv_timeout(PATIENCE) else {
                panic!("Chromium did not answer {method}: {}", fs::read_to_string(self.folder.join("log")).unwrap());
            };
            if message["id"] == self.serial {
                assert!(message["error"].is_null(), "{request}: {message}");
                return message["result"].clone();
            }
            self.events.push(message);
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
        self.wait(&format!("location.href == '{url}' && document.readyState == 'complete'"));
    }

    /// The value of a JavaScript expression, in which `$` finds an element and `all` the texts of several.
    #[track_caller]
    pub fn eval(&mut self, expression: &str) -> Value {
        let expression = format!(
            "(($, all) => ({expression}))(it => document.querySelector(it), \
             it => [...document.querySelectorAll(it)].map(found => found.title || found.textContent))"
        );
        let answer = self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}));
        assert!(answer["exceptionDetails"].is_null(), "{expression}: {answer}");
        answer["result"]["value"].clone()
    }

    #[track_caller]
    pub fn wait(&mut self, expression: &str) {
        wait_for(expression, || self.eval(expression) == true);
    }

    /// Types over whatever the focused field holds.
    pub fn write(&mut self, text: &str) {
        self.eval("document.activeElement.select()");
        self.call("Input.insertText", json!({"text": text}));
    }

    /// Presses keys in turn: `Tab`, `Enter` or `/`, with spaces between.
    pub fn press(&mut self, keys: &str) {
        for (key, kind) in keys.split(' ').flat_map(|key| [(key, "keyDown"), (key, "keyUp")]) {
            let (code, text) = match key {
                "Tab" => (9, ""),
                "Enter" => (13, "\r"),
                _ => (191, key),
            };
            let event = json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text});
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    pub fn resize(&mut self, width: u32) {
        let metrics = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", metrics);
    }

    pub fn prefer(&mut self, scheme: &str) {
        self.call(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    /// Saves the whole page in `target/tmp`, for a person to look at.
    pub fn screenshot(&mut self, name: &str) {
        let clip = self.eval("{x: 0, y: 0, width: innerWidth, height: document.body.scrollHeight, scale: 1}");
        let shot = self.call("Page.captureScreenshot", json!({"clip": clip, "captureBeyondViewport": true}));
        let png = Command::new("base64").arg("-d").attempt(shot["data"].as_str().unwrap().as_bytes()).stdout;
        fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.png")), png).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Its other processes end with it.
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
