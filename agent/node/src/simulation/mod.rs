//! A seeded simulation of a cluster: three nodes' real state machines and two real controllers, around models of the
//! API server, the kernel, the disk and the kubelet.
//!
//! Each step lets one thread of one program do one thing, or brings a fault. `BERTH_SIMULATION_STEPS` sets how many
//! there are in all, and `BERTH_SIMULATION_SEED` the first episode's seed.

mod agent;
mod api;
mod checks;
mod disk;
mod host;
mod kernel;
mod kubelet;
mod watches;
mod world;

use std::{env, thread};

use self::world::World;

const EPISODE_STEPS: u64 = 10_000;

/// Names the seed if an episode fails.
struct Episode(u64);

impl Drop for Episode {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("to repeat this episode, set BERTH_SIMULATION_SEED={}", self.0);
        }
    }
}

#[test]
fn no_address_is_ever_live_twice_and_none_leaks() {
    let setting = |name, default: u64| env::var(name).map_or(default, |text| text.parse().unwrap());
    let (steps, first_seed) = (setting("BERTH_SIMULATION_STEPS", 50_000), setting("BERTH_SIMULATION_SEED", 1));
    let mut coverage = checks::Coverage::default();
    for seed in first_seed..first_seed + steps.div_ceil(EPISODE_STEPS) {
        let (_episode, mut world) = (Episode(seed), World::new(seed));
        for _ in 0..EPISODE_STEPS {
            world.step();
            checks::no_address_is_live_twice(&world);
            checks::no_block_is_exported_by_two_nodes(&world);
            coverage.observe(&world);
        }
        world.recover();
        checks::nothing_has_leaked(&world);
        checks::all_comes_back_and_can_be_used_again(&mut world);
        coverage.end_episode();
    }
    println!("{steps} steps: {coverage}");
    coverage.assert_that_addresses_moved();
}
