//! Loads the programs, fills their maps and runs them.

use std::net::SocketAddr;
use std::path::PathBuf;

use aya::maps::{Array, PerCpuArray, PerCpuHashMap, PerCpuValues};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use aya::{Ebpf, EbpfLoader};
use berth_ebpf_types::{Bucket, Lease, Traffic, Tuple, UDP, V4, V6, class};
use berth_tests::lab::{Crafted, Family, Protocol};
use nix::time::{ClockId, clock_gettime};

pub const FROM_POD: &str = "berth_from_pod";
pub const FROM_NET: &str = "berth_from_net";
pub const TO_POD: &str = "berth_to_pod";
pub const TO_NET: &str = "berth_to_net";

/// The verdict that hands a packet on.
pub const NEXT: i32 = -1;
pub const REDIRECT: i32 = 7;

/// Test runs arrive on loopback, whose MAC is zero. They send nothing.
pub const DEVICE: u32 = 1;
pub const OUT_DEVICE: u32 = 77;
pub const MARK: u32 = 0x0004_0000;
const BUCKETS: u32 = 64;

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Ways<const N: usize>(Bucket<N>);

// SAFETY: a bucket is integers with no padding.
unsafe impl<const N: usize> aya::Pod for Ways<N> {}

/// The fields of `__sk_buff` that the tests set and read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context {
    pub mark: u32,
    pub priority: u32,
    pub gso_size: u32,
}

/// Their places in it, in 32-bit words.
const FIELDS: [usize; 3] = [2, 8, 44];

pub struct Outcome {
    pub verdict: i32,
    pub frame: Vec<u8>,
    pub context: Context,
}

/// The parts of a lease that do not follow from its two packets.
#[derive(Clone, Copy)]
pub struct Terms {
    pub device: u32,
    pub out_device: u32,
    pub max_len: u16,
    pub seconds_left: i64,
    pub priority: u32,
    pub way: usize,
    /// Changes the lease after it is sealed, as a half-finished write would.
    pub torn: bool,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            device: DEVICE,
            out_device: OUT_DEVICE,
            max_len: 1500,
            seconds_left: 3600,
            priority: 0,
            way: 0,
            torn: false,
        }
    }
}

pub struct Rig {
    ebpf: Ebpf,
    epoch: u64,
}

impl Rig {
    pub fn new() -> Self {
        let shipped = concat!(env!("CARGO_MANIFEST_DIR"), "/../agent/dataplane/src/fastpath/berth.bpf.o");
        let object = std::env::var_os("BERTH_EBPF_OBJECT").map_or(shipped.into(), PathBuf::from);
        let ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("MARK", &MARK, true)
            .override_global("BUCKET_MASK", &(BUCKETS - 1), true)
            .map_max_entries("LEASES4", BUCKETS)
            .map_max_entries("LEASES6", BUCKETS)
            .load_file(&object)
            .expect("root can load the object");
        let mut rig = Self { ebpf, epoch: 0 };
        rig.set_epoch(0x5eed_0fe9_0c4a_11ed);
        rig
    }

    pub fn set_epoch(&mut self, epoch: u64) {
        self.epoch = epoch;
        Array::try_from(self.ebpf.map_mut("EPOCH").unwrap()).unwrap().set(0, epoch, 0).unwrap();
    }

    /// Stores a lease that turns packets like `from` into packets like `to`.
    pub fn lease(&mut self, from: &Crafted, to: &Crafted, terms: Terms) {
        match from.family() {
            Family::V4 => self.store::<V4>("LEASES4", from, to, terms),
            Family::V6 => self.store::<V6>("LEASES6", from, to, terms),
        }
    }

    fn store<const N: usize>(&mut self, map: &str, from: &Crafted, to: &Crafted, terms: Terms) {
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).unwrap();
        let macs = to.macs.concat();
        let mut lease = Lease::<N> {
            key: tuple(from, terms.device | if from.protocol == Protocol::Udp { UDP } else { 0 }),
            to: tuple(to, terms.out_device),
            macs: std::array::from_fn(|word| u32::from_ne_bytes(macs.as_chunks().0[word])),
            max_len: terms.max_len,
            class: class(from.ttl, from.tos),
            expires: ((now.tv_sec() + terms.seconds_left) * 1_000_000_000 + now.tv_nsec()).cast_unsigned(),
            priority: terms.priority,
            seal: 0,
        };
        lease.seal = lease.sealed(self.epoch);
        lease.to.ports ^= u32::from(terms.torn);
        let index = lease.key.bucket(self.epoch) % BUCKETS;
        let mut leases = Array::<_, Ways<N>>::try_from(self.ebpf.map_mut(map).unwrap()).unwrap();
        let mut ways = leases.get(&index, 0).unwrap();
        // The programs never store a flow twice.
        ways.0.iter_mut().filter(|way| way.key.same_flow(&lease.key)).for_each(|way| way.key.ports ^= 0x8000_8000);
        ways.0[terms.way] = lease;
        leases.set(index, ways, 0).unwrap();
    }

    pub fn run(&mut self, program: &str, frame: &[u8]) -> Outcome {
        self.run_with(program, frame, Context::default())
    }

    pub fn run_with(&mut self, program: &str, frame: &[u8], context: Context) -> Outcome {
        let program: &mut SchedClassifier = self.ebpf.program_mut(program).unwrap().try_into().unwrap();
        if program.fd().is_err() {
            program.load().expect("the verifier accepts the program");
        }
        let mut words = [[0; 4]; 48];
        for (place, value) in FIELDS.into_iter().zip([context.mark, context.priority, context.gso_size]) {
            words[place] = value.to_ne_bytes();
        }
        let (mut output, mut after) = (vec![0; frame.len() + 64], [[0; 4]; 64]);
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ctx_in: Some(words.as_flattened()),
            ctx_out: Some(after.as_flattened_mut()),
            ..Default::default()
        };
        let result = program.test_run(options).expect("the kernel runs the program");
        output.truncate(result.data_size_out as usize);
        let [mark, priority, gso_size] = FIELDS.map(|place| u32::from_ne_bytes(after[place]));
        Outcome {
            verdict: result.return_value.cast_signed(),
            frame: output,
            context: Context { mark, priority, gso_size },
        }
    }

    /// Requires that both ingress programs turn `frame` into `expected` and redirect it.
    #[track_caller]
    pub fn assert_repeats(&mut self, frame: &[u8], expected: &[u8]) {
        for program in [FROM_POD, FROM_NET] {
            let outcome = self.run(program, frame);
            assert_eq!((outcome.verdict, &outcome.frame[..]), (REDIRECT, expected), "{program} on {frame:02x?}");
        }
    }

    /// Requires that both ingress programs leave `frame`, unchanged, to the stack.
    #[track_caller]
    pub fn assert_passes(&mut self, what: &str, frame: &[u8]) {
        for program in [FROM_POD, FROM_NET] {
            let outcome = self.run(program, frame);
            assert_eq!((outcome.verdict, &outcome.frame[..]), (NEXT, frame), "{program} on {what}");
        }
    }

    /// Makes the programs count a device's traffic, as the agent does for a pod.
    pub fn count(&mut self, device: u32) {
        let zeroes = PerCpuValues::try_from(vec![Traffic::default(); aya::util::nr_cpus().unwrap()]).unwrap();
        PerCpuHashMap::try_from(self.ebpf.map_mut("TRAFFIC").unwrap()).unwrap().insert(device, zeroes, 0).unwrap();
    }

    /// The packets and bytes of one direction and path.
    pub fn traffic(&self, device: u32, direction: usize, path: usize) -> [u64; 2] {
        let map = PerCpuHashMap::<_, u32, Traffic>::try_from(self.ebpf.map("TRAFFIC").unwrap()).unwrap();
        let cpus = map.get(&device, 0).unwrap();
        [0, 1].map(|unit| cpus.iter().map(|traffic| traffic[direction][path][unit]).sum())
    }

    pub fn resets(&self) -> u64 {
        let map = PerCpuArray::<_, u64>::try_from(self.ebpf.map("RESETS").unwrap()).unwrap();
        map.get(&0, 0).unwrap().iter().sum()
    }
}

fn tuple<const N: usize>(packet: &Crafted, device: u32) -> Tuple<N> {
    let addresses = packet.address_bytes();
    let ([a, b], [c, d]) = (packet.source.port().to_be_bytes(), packet.destination.port().to_be_bytes());
    Tuple {
        addresses: std::array::from_fn(|word| u64::from_ne_bytes(addresses.as_chunks().0[word])),
        ports: u32::from_ne_bytes([a, b, c, d]),
        device,
    }
}

/// What forwarding makes of `packet`, with these addresses.
pub fn forwarded(packet: &Crafted, source: SocketAddr, destination: SocketAddr) -> Crafted {
    let macs = [[2, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]];
    Crafted { macs, source, destination, ttl: packet.ttl - 1, ..packet.clone() }
}

/// A pod's packet and its masqueraded form, in each family and protocol.
pub fn flows() -> impl Iterator<Item = (Crafted, Crafted)> {
    Family::BOTH.into_iter().flat_map(|family| {
        Protocol::BOTH.map(|protocol| {
            let (pod, node) =
                (family.address("10.244.1.17", "fd00:244:1::11"), family.address("192.0.2.11", "2001:db8::11"));
            let from =
                Crafted::new(protocol, (pod, 40_000).into(), (family.masqueraded(), 443).into(), b"sixteen bytes...");
            let to = forwarded(&from, (node, 61_234).into(), from.destination);
            (from, to)
        })
    })
}

/// Runs `check` on each of [`flows`], with a lease that has been seen to work.
pub fn each_leased(mut check: impl FnMut(&mut Rig, &Crafted, &Crafted)) {
    let mut rig = Rig::new();
    for (from, to) in flows() {
        rig.lease(&from, &to, Terms::default());
        rig.assert_repeats(&from.frame(), &to.frame());
        check(&mut rig, &from, &to);
    }
}
