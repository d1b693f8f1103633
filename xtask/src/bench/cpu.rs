//! All the CPU time that work on this thread causes, and none of other programs'.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::time::ClockId;
use nix::unistd::Pid;

/// Counts this thread, the agents, and the kernel's threads, which do deferred packet work and clean-up.
pub struct Meter {
    others: Vec<ClockId>,
}

impl Meter {
    pub fn new(agents: impl Iterator<Item = u32>) -> Result<Self> {
        let processes = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let pids = processes.filter(|pid| is_kernel_thread(*pid)).chain(agents);
        Ok(Self { others: pids.flat_map(|pid| ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed()))).collect() })
    }

    /// The seconds of CPU time that `work`, which must not sleep, costs.
    pub fn cost(&self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        let (others, own) = (self.read_others(), ThreadClock::start()?);
        work()?;
        let own = own.elapsed()?;
        // A kernel thread may have ended meanwhile.
        let spent =
            others.into_iter().zip(self.read_others()).filter_map(|(before, after)| after?.checked_sub(before?));
        Ok((own + spent.sum()).as_secs_f64())
    }

    fn read_others(&self) -> Vec<Option<Duration>> {
        self.others.iter().map(|clock| clock.now().ok().map(Into::into)).collect()
    }
}

/// All the CPU time that a process has used.
pub fn time_of(pid: u32) -> Result<Duration> {
    Ok(ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed()))?.now()?.into())
}

fn is_kernel_thread(pid: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let flags = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(6)?.parse::<i64>().ok());
    flags.is_some_and(|flags| flags & i64::from(nix::libc::PF_KTHREAD) != 0)
}

/// Some kernels leave softirqs, where packets are forwarded, out of a thread's CPU clock. So this takes
/// the time that passed, less that spent waiting for a CPU, wherever the kernel tells the latter.
struct ThreadClock {
    started: Instant,
    queued: Option<Duration>,
    cpu: Duration,
}

impl ThreadClock {
    fn start() -> Result<Self> {
        let statistics = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
        let queued = statistics.split(' ').nth(1).and_then(|field| field.parse().ok()).map(Duration::from_nanos);
        Ok(Self { queued, cpu: ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into(), started: Instant::now() })
    }

    fn elapsed(&self) -> Result<Duration> {
        let (passed, now) = (self.started.elapsed(), Self::start()?);
        Ok(match now.queued.zip(self.queued) {
            Some((after, before)) => passed.saturating_sub(after - before),
            None => now.cpu - self.cpu,
        })
    }
}
