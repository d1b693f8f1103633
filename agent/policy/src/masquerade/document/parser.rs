//! serde-saphyr's options, and a type that takes any value from it.

use std::{fmt, thread};

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, NonFiniteFloatPolicy, Options, Spanned, Tagged};

use super::{
    limits::{BYTES_PER_VALUE, MAX_DEPTH, MAX_VALUES},
    tree::Value,
};
use crate::masquerade::report::Problem;

pub fn options() -> Options {
    serde_saphyr::options! {
        // Wide enough for what `limits::check` lets pass.
        budget: serde_saphyr::budget! {
            max_nodes: MAX_VALUES,
            max_total_scalar_bytes: 2 * MAX_VALUES * BYTES_PER_VALUE,
            max_recorded_anchor_bytes: 2 * MAX_VALUES * BYTES_PER_VALUE,
            max_depth: MAX_DEPTH,
            max_events: 4 * MAX_VALUES,
            max_aliases: MAX_VALUES,
            max_anchors: MAX_VALUES,
            max_documents: MAX_VALUES,
            max_merge_keys: MAX_VALUES,
            enforce_alias_anchor_ratio: false,
        },
        // Go has its own rules for these three.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        ignore_binary_tag_for_string: true,
        legacy_octal_numbers: true,
        bom_inside_document_as_content: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        emit_comments: false,
        with_snippet: false,
    }
}

/// The parser recurses. At [`MAX_DEPTH`], an unoptimised build needs more stack than a thread has by default.
pub fn with_enough_stack<T: Send>(parse: impl FnOnce() -> T + Send) -> Result<T, Problem> {
    thread::scope(|scope| match thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, parse) {
        Ok(parser) => Ok(parser.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        Err(error) => Err(Problem::new(0, format!("cannot start a thread to read it: {error}; try again"))),
    })
}

/// A value as it is written, with aliases expanded.
pub struct Written {
    pub line: usize,
    /// Where it starts in the text, in bytes.
    pub offset: usize,
    pub tag: Option<Box<str>>,
    pub shape: Shape,
}

pub enum Shape {
    Scalar(Value),
    List(Vec<Written>),
    Map(Vec<(Written, Written)>),
}

impl<'de> Deserialize<'de> for Written {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value: Tagged(shape, tag), defined, .. } = Spanned::deserialize(deserializer)?;
        let offset = defined.span().byte_offset().unwrap_or_default() as usize;
        Ok(Self { line: (defined.line() as usize).max(1), offset, tag: tag.map(Into::into), shape })
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyShape)
    }
}

struct AnyShape;

impl<'de> Visitor<'de> for AnyShape {
    type Value = Shape;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::Scalar(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Shape, E> {
        Ok(Shape::Scalar(Value::Bool(value)))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Shape, E> {
        Ok(Shape::Scalar(Value::Integer(value)))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Shape, E> {
        Ok(Shape::Scalar(value.try_into().map_or(Value::Float(value as f64), Value::Integer)))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Shape, E> {
        Ok(Shape::Scalar(Value::Float(value)))
    }

    fn visit_str<E>(self, value: &str) -> Result<Shape, E> {
        Ok(Shape::Scalar(Value::Text(value.into())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Shape, A::Error> {
        collect(|| items.next_element()).map(Shape::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Shape, A::Error> {
        collect(|| entries.next_entry()).map(Shape::Map)
    }
}

fn collect<T, E>(mut next: impl FnMut() -> Result<Option<T>, E>) -> Result<Vec<T>, E> {
    let mut all = Vec::new();
    while let Some(item) = next()? {
        all.push(item);
    }
    // A file may hold very many short lists.
    all.shrink_to_fit();
    Ok(all)
}
