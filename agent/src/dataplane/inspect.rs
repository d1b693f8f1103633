//! Reads the kernel for `berth explain` and `berth doctor`, and changes nothing.
