//! Masquerading, with real packets, as a stand-in for ip-masq-agent and as part of the full agent.

/// Makes a test for each mode from functions that take one.
macro_rules! in_both_modes {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use berth_tests::masquerade::Mode;

            #[test]
            fn full() {
                super::$test(Mode::Full);
            }

            #[test]
            fn masquerade_only() {
                super::$test(Mode::Only);
            }
        }
    )+};
}

mod bad_config;
mod check_config;
mod command_line;
mod forward_chains;
mod old_chain;
mod reload;
mod repair;
mod support;
mod translation;
mod verdicts;
