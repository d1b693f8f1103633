fn main() -> std::process::ExitCode {
    berth::cni::main()
}
