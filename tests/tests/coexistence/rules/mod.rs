//! berth's nftables table beside `nft`, and beside other programs' tables.

mod differences;
mod large;
mod neighbours;
mod oracle;
mod support;
