//! Decodes a client's message. It borrows from the frame, and the payload stays unparsed.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::json::Text;
use crate::{Encoding, Format, Ref, json};

/// The first byte of a binary broadcast from a client.
const KIND_PUSH: u8 = 3;

/// Refs are counters, or at most UUIDs. Each channel keeps two.
const MAX_REF_BYTES: usize = 257;

#[derive(Debug)]
pub struct Inbound<'a> {
    pub join_ref: RawRef<'a>,
    pub reference: RawRef<'a>,
    pub topic: Cow<'a, str>,
    pub push: Push<'a>,
}

#[derive(Debug)]
pub enum Push<'a> {
    Event {
        event: Cow<'a, str>,
        payload: &'a RawValue,
    },
    /// A broadcast in a binary frame. Its payload is not validated yet.
    Binary {
        event: &'a str,
        metadata: Option<&'a RawValue>,
        encoding: Encoding,
        payload: &'a [u8],
    },
}

/// A ref as it lies in the frame. Most are never echoed, so most are never copied.
#[derive(Clone, Copy, Debug)]
pub enum RawRef<'a> {
    Json(&'a RawValue),
    Text(&'a str),
}

impl RawRef<'_> {
    pub fn to_ref(self) -> Ref {
        Ref(match self {
            Self::Json(json) => (json.get() != "null").then(|| json.get().into()),
            Self::Text(text) => Some(json::quoted(text).into()),
        })
    }
}

#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(borrow, default)]
    join_ref: Option<&'a RawValue>,
    #[serde(borrow, rename = "ref")]
    reference: &'a RawValue,
    #[serde(borrow)]
    topic: Text<'a>,
    #[serde(borrow)]
    event: Text<'a>,
    #[serde(borrow)]
    payload: &'a RawValue,
}

impl<'a> Inbound<'a> {
    /// `None` if the message is malformed.
    pub fn from_text(format: Format, text: &'a str) -> Option<Self> {
        let mut parser = serde_json::Deserializer::from_str(text);
        let fields = match format {
            // A derived struct would take an array too.
            Format::V1 if !text.trim_start().starts_with('{') => return None,
            Format::V1 => Fields::deserialize(&mut parser).ok()?,
            Format::V2 => parser.deserialize_seq(FieldsInOrder).ok()?,
        };
        parser.end().ok()?;
        let bounded =
            |json: &'a RawValue| (json.get().len() <= MAX_REF_BYTES).then_some(RawRef::Json(json));
        Some(Self {
            join_ref: bounded(fields.join_ref.unwrap_or(RawValue::NULL))?,
            reference: bounded(fields.reference)?,
            topic: fields.topic.0,
            push: Push::Event { event: fields.event.0, payload: fields.payload },
        })
    }

    /// `None` if the message is malformed.
    pub fn from_binary(format: Format, frame: &'a [u8]) -> Option<Self> {
        let (&[kind, join_ref, reference, topic, event, metadata, encoding], mut rest) =
            frame.split_first_chunk()?;
        if (format, kind) != (Format::V2, KIND_PUSH) {
            return None;
        }
        let mut field = |length: u8| str::from_utf8(rest.split_off(..usize::from(length))?).ok();
        let (join_ref, reference) = (field(join_ref)?, field(reference)?);
        let (topic, event) = (field(topic)?, field(event)?);
        let metadata = match field(metadata)? {
            "" => None,
            json => Some(serde_json::from_str(json).ok()?),
        };
        let encoding = if encoding == 0 { Encoding::Bytes } else { Encoding::Json };
        Some(Self {
            join_ref: RawRef::Text(join_ref),
            reference: RawRef::Text(reference),
            topic: topic.into(),
            push: Push::Binary { event, metadata, encoding, payload: rest },
        })
    }
}

/// Reads format 2's array, which may have further elements.
struct FieldsInOrder;

impl<'a> Visitor<'a> for FieldsInOrder {
    type Value = Fields<'a>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("[join_ref, ref, topic, event, payload]")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut array: A) -> Result<Fields<'a>, A::Error> {
        let short = || A::Error::custom("too few elements");
        let fields = Fields {
            join_ref: array.next_element()?,
            reference: array.next_element()?.ok_or_else(short)?,
            topic: array.next_element()?.ok_or_else(short)?,
            event: array.next_element()?.ok_or_else(short)?,
            payload: array.next_element()?.ok_or_else(short)?,
        };
        while array.next_element::<IgnoredAny>()?.is_some() {}
        Ok(fields)
    }
}
