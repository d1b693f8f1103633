//! The one way in which drift is put right: say so, keep out of a fight, repair, count.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use berth_dataplane::sysctl;
use berth_proto::{attachment::PodRef, condition::State, reason::Reason, status::Drift};

use crate::{
    Board,
    damper::{Damper, contested},
};

/// After the kernel has refused something.
pub const RETRY: Duration = Duration::from_secs(1);

/// `Err` gives the time at which to try again.
pub type Mended = Result<(), Instant>;

pub struct Mender<'a> {
    pub board: &'a Board,
    pub damper: &'a mut Damper,
    pub pod: Option<&'a PodRef>,
    /// Publishes the condition of the thing repaired.
    pub show: &'a mut dyn FnMut(State),
}

impl Mender<'_> {
    /// `fix` returns what it put right. With no `drift` it is a planned change, and no repair.
    pub fn mend(self, drift: Option<&Drift>, fix: impl FnOnce() -> Result<Vec<Drift>>) -> Mended {
        if let Some(drift) = drift {
            let finding = format!("{} is missing or changed", drift.what);
            if let Err(due) = self.damper.admit(Instant::now()) {
                (self.show)(contested(&finding));
                return Err(due);
            }
            (self.show)(State::no(Reason::Drifted, finding));
        }
        match fix() {
            Ok(repaired) => {
                repaired.iter().filter(|_| drift.is_some()).for_each(|drift| self.board.repaired(self.pod, drift));
                (self.show)(State::in_sync());
                Ok(())
            }
            Err(error) => {
                (self.show)(State::refused(&error));
                Err(Instant::now() + RETRY)
            }
        }
    }
}

/// Keeps settings under `/proc/sys/net`. Most send no notification, so callers poll.
#[derive(Default)]
pub struct Sysctls {
    /// The values that have been right once. Losing one is drift, and being asked for a new one is not.
    settled: BTreeSet<(String, String)>,
    damper: Damper,
}

impl Sysctls {
    pub fn ensure<V: AsRef<str>>(&mut self, board: &Board, wanted: &[(String, V)], show: &mut dyn FnMut(State)) {
        let is_wrong = |path: &str, value: &str| !sysctl::read(path).is_ok_and(|now| now == value);
        let wrong: Vec<_> = wanted.iter().filter(|(path, value)| is_wrong(path, value.as_ref())).collect();
        let drift = |path: &str| Drift { kind: "sysctl", what: format!("the sysctl net/{path}") };
        let owned = |(path, value): &(String, V)| (path.clone(), value.as_ref().to_owned());
        let drifted = wrong.iter().find(|it| self.settled.contains(&owned(it))).map(|(path, _)| drift(path));
        let fix =
            || wrong.iter().map(|(path, value)| sysctl::write(path, value.as_ref()).map(|()| drift(path))).collect();
        if (Mender { board, damper: &mut self.damper, pod: None, show }).mend(drifted.as_ref(), fix).is_ok() {
            self.settled = wanted.iter().map(owned).collect();
        }
    }
}
