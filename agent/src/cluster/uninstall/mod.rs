//! Takes berth out of a cluster.
