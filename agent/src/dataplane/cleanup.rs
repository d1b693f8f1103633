//! Removes what berth made on a node.
