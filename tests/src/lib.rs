pub mod lab;
pub mod masquerade;
