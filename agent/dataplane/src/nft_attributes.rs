//! Attribute numbers from linux/netfilter/nf_tables.h.

/// Every kind of object names its table with this.
pub const TABLE: u16 = 1;
pub const TABLE_FLAGS: u16 = 2;
pub const CHAIN_NAME: u16 = 3;
pub const CHAIN_HOOK: u16 = 4;
pub const CHAIN_POLICY: u16 = 5;
pub const HOOK_NUMBER: u16 = 1;
pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;
pub const EXPRESSION_NAME: u16 = 1;
pub const EXPRESSION_DATA: u16 = 2;
pub const COUNTER_PACKETS: u16 = 2;
pub const EXTENSION_NAME: u16 = 1;
pub const EXTENSION_SETTINGS: u16 = 3;
pub const META_KEY: u16 = 2;
pub const PAYLOAD_BASE: u16 = 2;
pub const PAYLOAD_OFFSET: u16 = 3;
pub const BITWISE_MASK: u16 = 4;
pub const CMP_OPERATOR: u16 = 2;
pub const CMP_DATA: u16 = 3;
pub const IMMEDIATE_DATA: u16 = 2;
pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;
pub const VERDICT_CODE: u16 = 1;
pub const VERDICT_CHAIN: u16 = 2;
pub const SET_NAME: u16 = 2;
pub const SET_ELEMENTS: u16 = 3;
pub const LIST_ELEMENT: u16 = 1;
pub const ELEMENT_KEY: u16 = 1;
pub const ELEMENT_FLAGS: u16 = 3;
