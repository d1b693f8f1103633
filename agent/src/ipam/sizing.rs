//! The arithmetic of `berth plan`.
