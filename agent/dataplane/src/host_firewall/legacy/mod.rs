//! Legacy iptables, whose tables are read and replaced whole through socket options.

mod socket;
mod table;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    thread::sleep,
    time::Duration,
};

use berth_proto::net::Family;

use self::socket::TableSocket;
pub use self::table::Table;

/// How often to try to take the lock, and to replace a table that others keep changing.
const ATTEMPTS: usize = 100;
const PAUSE: Duration = Duration::from_millis(100);

/// Reads a table, if it exists.
pub fn read(family: Family, name: &str) -> io::Result<Option<Table>> {
    // Asking the kernel for a table creates it, and its hooks would then slow every packet and mislead
    // programs that pick a backend by what exists.
    let list = format!("/proc/thread-self/net/{}_tables_names", family.pick("ip", "ip6"));
    match fs::read_to_string(&list) {
        Ok(names) if names.lines().any(|line| line == name) => {}
        Ok(_) => return Ok(None),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(io::Error::new(error.kind(), format!("{list}, which only root can read: {error}"))),
    }
    let socket = TableSocket::open(family, name)?;
    retry(|| socket.read()).map(Some)
}

/// As [`read`], but a user other than root, who cannot tell whether a table exists, sees none.
pub fn read_if_visible(family: Family, name: &str) -> io::Result<Option<Table>> {
    if nix::unistd::geteuid().is_root() { read(family, name) } else { Ok(None) }
}

/// Deletes the jumps from a hook's chain to `chain`, and the chain unless something else still uses it.
pub fn remove_chain(family: Family, table: &str, hook: i32, chain: &str) -> io::Result<()> {
    let _lock = lock()?;
    let socket = TableSocket::open(family, table)?;
    retry(|| {
        let old = socket.read()?;
        socket.replace(&old, &old.without_chain(hook, chain))
    })
}

/// Takes iptables' own lock where the host's is mounted. Without it the kernel still refuses a replacement
/// that was made from a table with another number of rules.
fn lock() -> io::Result<Option<File>> {
    let path = std::env::var_os("XTABLES_LOCKFILE").unwrap_or_else(|| "/run/xtables.lock".into());
    let file = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let locked = retry(|| Ok(file.try_lock()?));
    locked.map_err(|error| io::Error::new(error.kind(), format!("cannot lock {}: {error}", path.display())))?;
    Ok(Some(file))
}

fn retry<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(PAUSE),
            outcome => return outcome,
        }
    }
    attempt()
}
