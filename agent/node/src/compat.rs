//! Methods that only the `berth` library's hidden `compat` folder needs, on types that it re-exports.

use crate::claims::messages::{Hold, Holder};

impl Hold {
    #[doc(hidden)]
    #[deprecated = "use `holder`"]
    pub fn is_of_a_block(&self) -> bool {
        self.holder() == Holder::NodeBlock
    }
}
