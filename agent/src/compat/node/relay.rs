//! Reports and commands have a channel each today. This joins them into the one that an older program reads.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll},
};

use berth_node::{cluster::command::ApiCommand, health::report};
use tokio::{
    runtime::Builder,
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
};

use crate::compat::model::status::Report;

#[derive(Clone)]
pub struct Relay {
    pub commands: UnboundedSender<ApiCommand>,
    channels: Arc<Mutex<Channels>>,
}

struct Channels {
    reports: UnboundedReceiver<report::Report>,
    commands: UnboundedReceiver<ApiCommand>,
    output: UnboundedSender<Report>,
}

impl Relay {
    /// Also returns where to send reports. The relay's thread ends with the last sender.
    pub fn start(output: UnboundedSender<Report>) -> (Self, UnboundedSender<report::Report>) {
        let ((to_reports, reports), (to_commands, commands)) = (unbounded_channel(), unbounded_channel());
        let channels = Arc::new(Mutex::new(Channels { reports, commands, output }));
        let shared = channels.clone();
        std::thread::spawn(move || {
            let relay = poll_fn(|context| lock(&shared).poll(context));
            match Builder::new_current_thread().build() {
                Ok(runtime) => runtime.block_on(relay),
                Err(error) => tracing::error!("cannot pass on the agent's reports: {error}"),
            }
        });
        (Self { commands: to_commands, channels }, to_reports)
    }

    /// Passes on the waiting reports now, for a caller that expects its own to have arrived.
    pub fn flush(&self) {
        let mut channels = lock(&self.channels);
        while let Ok(report) = channels.reports.try_recv() {
            _ = Report::of(report).map(|report| channels.output.send(report));
        }
    }
}

impl Channels {
    fn poll(&mut self, context: &mut Context) -> Poll<()> {
        loop {
            match (self.reports.poll_recv(context), self.commands.poll_recv(context)) {
                (Poll::Ready(None), Poll::Ready(None)) => return Poll::Ready(()),
                (Poll::Pending | Poll::Ready(None), Poll::Pending | Poll::Ready(None)) => return Poll::Pending,
                (report, command) => {
                    if let Poll::Ready(Some(report)) = report {
                        _ = Report::of(report).map(|report| self.output.send(report));
                    }
                    if let Poll::Ready(Some(command)) = command {
                        _ = self.output.send(Report::Order(Box::new(command.into())));
                    }
                }
            }
        }
    }
}

fn lock(channels: &Mutex<Channels>) -> MutexGuard<'_, Channels> {
    channels.lock().unwrap_or_else(PoisonError::into_inner)
}
