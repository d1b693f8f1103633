//! `berth doctor`: `facts` reads the node, and `judge`, which is pure, finds what is wrong with it.

pub mod facts;
mod files;
pub mod judge;
