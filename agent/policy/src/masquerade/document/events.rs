//! A safe face for libyaml's parser.
//!
//! Go's YAML library is a port of libyaml, so this parser accepts the same files. YAML 1.2 parsers do not: they
//! refuse, for one, a bracketed list whose lines are not indented.

use std::{ffi::CStr, marker::PhantomData, mem::MaybeUninit};

use libyaml_rs as sys;

pub enum Event {
    /// The start of the stream, or either end of a document.
    Boundary,
    StreamEnd,
    Alias(String),
    Scalar {
        anchor: Option<String>,
        tag: Option<String>,
        text: String,
        plain: bool,
        literal: bool,
    },
    ListStart {
        anchor: Option<String>,
    },
    MapStart {
        anchor: Option<String>,
    },
    CollectionEnd,
}

pub struct SyntaxError {
    pub line: usize,
    pub problem: String,
    /// What was being read, and the line on which it began.
    pub context: Option<(String, usize)>,
}

pub struct Events<'a> {
    /// From `Box::into_raw`: the parser points to itself, so it must never move or be borrowed uniquely.
    parser: *mut sys::yaml_parser_t,
    input: PhantomData<&'a str>,
}

impl<'a> Events<'a> {
    pub fn new(text: &'a str) -> Self {
        let parser = Box::into_raw(Box::<sys::yaml_parser_t>::new_uninit()).cast();
        // SAFETY: `parser` is writable, and is initialised first. `input` keeps the text alive as long as the parser.
        unsafe {
            // This only allocates, and aborts rather than fail.
            let _ = sys::yaml_parser_initialize(parser);
            sys::yaml_parser_set_encoding(parser, sys::YAML_UTF8_ENCODING);
            sys::yaml_parser_set_input_string(parser, text.as_ptr(), text.len() as u64);
        }
        Self { parser, input: PhantomData }
    }

    /// The next event and its line. After an error or the end, that is `StreamEnd`.
    pub fn read(&mut self) -> Result<(Event, usize), SyntaxError> {
        let mut raw = MaybeUninit::<sys::yaml_event_t>::uninit();
        // SAFETY: the parser is initialised. On success it has filled the event, which is copied and then freed once.
        unsafe {
            if !sys::yaml_parser_parse(self.parser, raw.as_mut_ptr()).ok {
                return Err(self.error());
            }
            let event = raw.assume_init_ref();
            let read = (convert(event), event.start_mark.line as usize + 1);
            sys::yaml_event_delete(raw.as_mut_ptr());
            Ok(read)
        }
    }

    fn error(&self) -> SyntaxError {
        // SAFETY: the parser is initialised and at rest, and its messages are null or static C strings.
        unsafe {
            let parser = &*self.parser;
            SyntaxError {
                line: parser.problem_mark.line as usize + 1,
                problem: copy(parser.problem.cast()).unwrap_or_default(),
                context: copy(parser.context.cast()).map(|context| (context, parser.context_mark.line as usize + 1)),
            }
        }
    }
}

impl Drop for Events<'_> {
    fn drop(&mut self) {
        // SAFETY: the parser is initialised, came from a box of this type, and is not used again.
        unsafe {
            sys::yaml_parser_delete(self.parser);
            drop(Box::from_raw(self.parser.cast::<MaybeUninit<sys::yaml_parser_t>>()));
        }
    }
}

/// # Safety
/// `event` must come from `yaml_parser_parse` and not be deleted yet.
unsafe fn convert(event: &sys::yaml_event_t) -> Event {
    // SAFETY: each arm reads the union member that the type names. Anchors and tags are null or C strings, and a
    // scalar's value is never null and has `length` bytes.
    unsafe {
        match event.type_ {
            sys::YAML_STREAM_START_EVENT | sys::YAML_DOCUMENT_START_EVENT | sys::YAML_DOCUMENT_END_EVENT => {
                Event::Boundary
            }
            sys::YAML_ALIAS_EVENT => Event::Alias(copy(event.data.alias.anchor).unwrap_or_default()),
            sys::YAML_SCALAR_EVENT => {
                let scalar = event.data.scalar;
                let bytes = std::slice::from_raw_parts(scalar.value, scalar.length as usize);
                Event::Scalar {
                    anchor: copy(scalar.anchor),
                    tag: copy(scalar.tag),
                    text: String::from_utf8_lossy(bytes).into_owned(),
                    plain: scalar.plain_implicit,
                    literal: scalar.style == sys::YAML_LITERAL_SCALAR_STYLE,
                }
            }
            sys::YAML_SEQUENCE_START_EVENT => Event::ListStart { anchor: copy(event.data.sequence_start.anchor) },
            sys::YAML_MAPPING_START_EVENT => Event::MapStart { anchor: copy(event.data.mapping_start.anchor) },
            sys::YAML_SEQUENCE_END_EVENT | sys::YAML_MAPPING_END_EVENT => Event::CollectionEnd,
            _ => Event::StreamEnd,
        }
    }
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn copy(text: *const u8) -> Option<String> {
    // SAFETY: it is not null here, so it is a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text.cast()) }.to_string_lossy().into_owned())
}
