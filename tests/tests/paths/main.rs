//! Every path over every transport: three agents and real kube-proxies against a real API server.

mod changes;
mod matrix;
mod setting;
mod site;
mod upgrade;
