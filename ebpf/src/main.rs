//! berth's fast path: the stack decides what happens to a flow, and these programs repeat it.
//!
//! Ingress either repeats a lease or notes the packet and lets it pass. Egress turns a noted
//! packet that nftables has marked into a lease. The tunnel's devices have programs of their own, which
//! also teach a lease the outer headers. The oldest kernel they are tested on is 6.1.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod checksum;
mod egress;
mod family;
mod ingress;
mod leases;
mod maps;
mod packet;
mod tunnel;
mod vxlan;

use aya_ebpf::{macros::classifier, programs::TcContext};
use packet::Skb;

/// Hands the packet to the next program or filter, under TCX and clsact alike.
const NEXT: i32 = -1;

/// The kind of device that a program is on.
type Side = u8;
const POD: Side = 0;
const NET: Side = 1;
const TUNNEL: Side = 2;

#[classifier]
pub fn berth_from_pod(context: TcContext) -> i32 {
    ingress::run::<POD>(Skb::new(&context))
}

#[classifier]
pub fn berth_from_net(context: TcContext) -> i32 {
    ingress::run::<NET>(Skb::new(&context))
}

#[classifier]
pub fn berth_from_tunnel(context: TcContext) -> i32 {
    ingress::run_on_tunnel(Skb::new(&context))
}

#[classifier]
pub fn berth_to_pod(context: TcContext) -> i32 {
    egress::run::<POD>(Skb::new(&context));
    NEXT
}

#[classifier]
pub fn berth_to_net(context: TcContext) -> i32 {
    egress::run::<NET>(Skb::new(&context));
    NEXT
}

#[classifier]
pub fn berth_to_tunnel(context: TcContext) -> i32 {
    egress::run::<TUNNEL>(Skb::new(&context));
    NEXT
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

// The verifier refuses a program that can reach this.
#[cfg(not(test))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
