//! Crashes, upgrades, other plugins and hostile hosts, on nodes with no API server.

mod away;
mod chaos;
mod clients;
mod crashes;
mod drift;
mod host;
mod leaks;
mod moving_in;
mod restarts;
mod store;
