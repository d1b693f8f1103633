pub mod chaos;
pub mod cluster;
pub mod lab;
pub mod masquerade;
pub mod scenarios;
