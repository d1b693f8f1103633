//! Lets any thread end the fast path's leases at once, without waiting for the fast path's own thread.

use std::sync::Arc;

use berth_dataplane::fastpath::Maps;
use ipnet::IpNet;

/// It holds None while the fast path is off.
#[derive(Clone, Default)]
pub struct Leases(pub(super) Option<Arc<Maps>>);

impl Leases {
    /// Sends every flow's next packet through the stack, after a change that may concern it.
    pub fn revoke(&self) {
        self.0.iter().for_each(|maps| maps.revoke_leases());
    }

    /// The same for the flows of these addresses alone.
    pub fn revoke_within(&self, ranges: &[IpNet]) {
        self.0.iter().for_each(|maps| maps.revoke_leases_within(ranges));
    }
}
