// Rust's own start-up reads /proc/self/maps and maps a signal stack, on every pod's way to its address.
#![cfg_attr(not(test), no_main)]

#[cfg(not(test))]
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    (!berth_cni::main()).into()
}
