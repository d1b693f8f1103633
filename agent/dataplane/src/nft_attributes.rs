//! Numbers from linux/netfilter/nf_tables.h and libnftnl that libc lacks. A bare `u16` is an attribute's.

pub const GET_FLOWTABLE: i32 = 23;
pub const GENERATION_ID: u16 = 1;

/// Every kind of object names its table with this.
pub const TABLE: u16 = 1;
pub const TABLE_FLAGS: u16 = 2;

pub const CHAIN_NAME: u16 = 3;
pub const CHAIN_HOOK: u16 = 4;
pub const CHAIN_POLICY: u16 = 5;
pub const CHAIN_TYPE: u16 = 7;
pub const CHAIN_FLAGS: u16 = 10;
pub const CHAIN_IS_BOUND: i32 = 4;
pub const HOOK_NUMBER: u16 = 1;
pub const HOOK_PRIORITY: u16 = 2;

pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;
pub const RULE_USERDATA: u16 = 7;
pub const EXPRESSION_NAME: u16 = 1;
pub const EXPRESSION_DATA: u16 = 2;

pub const SET_NAME: u16 = 2;
pub const SET_FLAGS: u16 = 3;
pub const SET_KEY_TYPE: u16 = 4;
pub const SET_KEY_LEN: u16 = 5;
pub const SET_DATA_TYPE: u16 = 6;
pub const SET_DESCRIPTION: u16 = 9;
pub const SET_TIMEOUT: u16 = 11;
pub const SET_EXPRESSION: u16 = 17;
pub const SET_IS_CONCATENATED: i32 = 0x80;
pub const DESCRIPTION_SIZE: u16 = 1;
pub const FIELD_LEN: u16 = 1;
/// In a message about elements.
pub const SET_ELEMENTS: u16 = 3;
pub const LIST_ELEMENT: u16 = 1;
pub const ELEMENT_KEY: u16 = 1;
pub const ELEMENT_DATA: u16 = 2;
pub const ELEMENT_FLAGS: u16 = 3;
pub const ELEMENT_USERDATA: u16 = 6;
pub const ELEMENT_EXPRESSION: u16 = 7;
pub const ELEMENT_KEY_END: u16 = 10;

pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;
pub const VERDICT_CODE: u16 = 1;
pub const VERDICT_CHAIN: u16 = 2;

// The notes that nft keeps in userdata.
pub const USERDATA_COMMENT: u8 = 0;
pub const USERDATA_KEY_ORDER: u8 = 0;
pub const HOST_ORDER: u32 = 1;
pub const NETWORK_ORDER: u32 = 2;
pub const USERDATA_ELEMENT_FLAGS: u8 = 1;
pub const RANGE_IS_OPEN: u32 = 1;

/// The register that an expression loads, in all that load a key.
pub const DREG: u16 = 1;
/// In `meta`, `ct` and `rt`.
pub const KEY: u16 = 2;
pub const META_KEY: u16 = KEY;
pub const META_SREG: u16 = 3;
pub const META_SECPATH: i32 = 25;
pub const CT_DIRECTION: u16 = 3;
pub const CT_SREG: u16 = 4;
pub const CT_SOURCE_IPV4: i32 = 19;
pub const CT_DESTINATION_IPV4: i32 = 20;
pub const CT_DESTINATION_IPV6: i32 = 22;
pub const RT_NEXTHOP4: i32 = 1;
pub const RT_NEXTHOP6: i32 = 2;
pub const RT_XFRM: i32 = 4;

pub const FIB_RESULT: u16 = 2;
pub const FIB_OIF: u32 = 1;
pub const FIB_ADDRESS_TYPE: u32 = 3;
pub const FIB_FLAGS: u16 = 3;
pub const FIB_SADDR: u32 = 1;
pub const FIB_DADDR: u32 = 1 << 1;
pub const FIB_IIF: u32 = 1 << 3;
pub const FIB_PRESENT: u32 = 1 << 5;

pub const PAYLOAD_BASE: u16 = 2;
pub const PAYLOAD_OFFSET: u16 = 3;
pub const PAYLOAD_LEN: u16 = 4;
pub const EXTHDR_TYPE: u16 = 2;
pub const EXTHDR_OFFSET: u16 = 3;
pub const EXTHDR_LEN: u16 = 4;
pub const EXTHDR_OP: u16 = 6;
pub const EXTHDR_TCP: u32 = 1;
pub const EXTHDR_SREG: u16 = 7;
pub const NUMGEN_MODULUS: u16 = 2;
pub const NUMGEN_TYPE: u16 = 3;

pub const IMMEDIATE_DREG: u16 = 1;
pub const IMMEDIATE_DATA: u16 = 2;
pub const BITWISE_SREG: u16 = 1;
pub const BITWISE_DREG: u16 = 2;
pub const BITWISE_LEN: u16 = 3;
pub const BITWISE_MASK: u16 = 4;
pub const BITWISE_XOR: u16 = 5;
pub const BYTEORDER_SREG: u16 = 1;
pub const BYTEORDER_DREG: u16 = 2;
pub const BYTEORDER_OP: u16 = 3;
pub const BYTEORDER_LEN: u16 = 4;
pub const BYTEORDER_SIZE: u16 = 5;
pub const CMP_SREG: u16 = 1;
pub const CMP_OPERATOR: u16 = 2;
pub const CMP_DATA: u16 = 3;
pub const DYNSET_SET: u16 = 1;
pub const DYNSET_OPERATION: u16 = 3;
pub const DYNSET_SREG: u16 = 4;
pub const DYNSET_DELETE: u32 = 2;
pub const LOOKUP_SET: u16 = 1;
pub const LOOKUP_SREG: u16 = 2;
pub const LOOKUP_DREG: u16 = 3;
pub const LOOKUP_FLAGS: u16 = 5;

pub const COUNTER_BYTES: u16 = 1;
pub const COUNTER_PACKETS: u16 = 2;
pub const LIMIT_RATE: u16 = 1;
pub const LIMIT_SECONDS: u16 = 2;
pub const LIMIT_BURST: u16 = 3;
pub const LIMIT_TYPE: u16 = 4;

pub const LOG_GROUP: u16 = 1;
pub const LOG_PREFIX: u16 = 2;
pub const REJECT_TYPE: u16 = 1;
pub const REJECT_CODE: u16 = 2;

pub const NAT_TYPE: u16 = 1;
pub const NAT_FAMILY: u16 = 2;
pub const NAT_ADDRESS_MIN: u16 = 3;
pub const NAT_ADDRESS_MAX: u16 = 4;
pub const NAT_PORT_MIN: u16 = 5;
pub const NAT_PORT_MAX: u16 = 6;
pub const NAT_FLAGS: u16 = 7;
pub const MASQ_FLAGS: u16 = 1;
pub const MASQ_PORT_MIN: u16 = 2;
pub const MASQ_PORT_MAX: u16 = 3;
pub const NAT_HAS_ADDRESS: u32 = 1;
pub const NAT_HAS_PORTS: u32 = 1 << 1;
pub const NAT_RANDOM_FULLY: u32 = 1 << 4;

// iptables' matches and targets.
pub const EXTENSION_NAME: u16 = 1;
pub const EXTENSION_SETTINGS: u16 = 3;
