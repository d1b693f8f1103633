// Rust's own start-up reads /proc/self/maps and maps a signal stack, on every pod's way to its address.
#![cfg_attr(all(target_os = "linux", not(test)), no_main)]

#[cfg(all(target_os = "linux", not(test)))]
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    (!berth_cni::main()).into()
}

#[cfg(not(target_os = "linux"))]
fn main() -> std::process::ExitCode {
    eprintln!("error: berth-cni runs only on a Linux node");
    std::process::ExitCode::FAILURE
}
