//! Parses the row messages of pgoutput, version 1. Malformed input is an error, never a panic.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::{Buf, Bytes};

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the replication stream sent a malformed message")]
pub(super) struct Malformed;

impl From<bytes::TryGetError> for Malformed {
    fn from(_: bytes::TryGetError) -> Self {
        Self
    }
}

/// An inserted row, with its values as Postgres writes them in text.
#[derive(Debug, PartialEq)]
pub(crate) struct Row {
    columns: Arc<[String]>,
    values: Vec<Option<Bytes>>,
}

impl Row {
    /// `None` for null, and for a column that the table lacks.
    pub(crate) fn get(&self, column: &str) -> Option<&str> {
        let index = self.columns.iter().position(|name| name == column)?;
        str::from_utf8(self.values.get(index)?.as_ref()?).ok()
    }
}

#[derive(Default)]
pub(super) struct Parser {
    /// Column names, by relation.
    relations: HashMap<u32, Arc<[String]>>,
}

impl Parser {
    /// `None` for a message that inserts no row.
    pub(super) fn parse(&mut self, mut message: Bytes) -> Result<Option<Row>, Malformed> {
        match message.try_get_u8()? {
            b'R' => self.learn_relation(message).map(|()| None),
            b'I' => self.insert(message).map(Some),
            // Updates, deletes, truncations, types and origins.
            b'U' | b'D' | b'T' | b'Y' | b'O' => Ok(None),
            _ => Err(Malformed),
        }
    }

    fn learn_relation(&mut self, mut message: Bytes) -> Result<(), Malformed> {
        let id = message.try_get_u32()?;
        let (_schema, _table, _identity) =
            (name(&mut message)?, name(&mut message)?, message.try_get_u8()?);
        let columns = (0..message.try_get_u16()?).map(|_| {
            let (_flags, name) = (message.try_get_u8()?, name(&mut message)?);
            let _type_and_modifier = message.try_get_u64()?;
            Ok(name)
        });
        self.relations.insert(id, columns.collect::<Result<_, Malformed>>()?);
        Ok(())
    }

    fn insert(&self, mut message: Bytes) -> Result<Row, Malformed> {
        let columns = self.relations.get(&message.try_get_u32()?).ok_or(Malformed)?.clone();
        if message.try_get_u8()? != b'N' || usize::from(message.try_get_u16()?) != columns.len() {
            return Err(Malformed);
        }
        let mut value = || match message.try_get_u8()? {
            b'n' => Ok(None),
            b't' => match message.try_get_u32()? as usize {
                length if length <= message.len() => Ok(Some(message.split_to(length))),
                _ => Err(Malformed),
            },
            _ => Err(Malformed),
        };
        let values = columns.iter().map(|_| value()).collect::<Result<_, _>>()?;
        Ok(Row { columns, values })
    }
}

fn name(message: &mut Bytes) -> Result<String, Malformed> {
    let end = message.iter().position(|&byte| byte == 0).ok_or(Malformed)?;
    String::from_utf8(message.split_to(end + 1)[..end].to_vec()).map_err(|_| Malformed)
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// A relation's message and an insert's, with the columns `c0`, `c1` and so on.
    fn messages(values: &[Option<String>]) -> [Vec<u8>; 2] {
        let (mut relation, mut insert) =
            (b"R\0\0\0\x07realtime\0messages\0d".to_vec(), b"I\0\0\0\x07N".to_vec());
        relation.put_u16(values.len() as u16);
        insert.put_u16(values.len() as u16);
        for (index, value) in values.iter().enumerate() {
            relation.put_slice(format!("\0c{index}\0").as_bytes());
            relation.put_u64(25 << 32);
            insert.put_u8(if value.is_some() { b't' } else { b'n' });
            if let Some(text) = value {
                insert.put_u32(text.len() as u32);
                insert.put_slice(text.as_bytes());
            }
        }
        [relation, insert]
    }

    fn values() -> impl Strategy<Value = Vec<Option<String>>> {
        prop::collection::vec(any::<Option<String>>(), 0..6)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_row_is_read_by_column_name(values in values()) {
            let (mut parser, [relation, insert]) = (Parser::default(), messages(&values));
            prop_assert_eq!(parser.parse(insert.clone().into()), Err(Malformed));
            prop_assert_eq!(parser.parse(relation.into()), Ok(None));
            let row = parser.parse(insert.into()).unwrap().unwrap();
            for (index, value) in values.iter().chain([&None]).enumerate() {
                prop_assert_eq!(row.get(&format!("c{index}")), value.as_deref());
            }
        }

        #[test]
        fn a_message_cut_short_is_an_error(values in values(), at in any::<prop::sample::Index>()) {
            let mut parser = Parser::default();
            for message in messages(&values) {
                let cut = Bytes::copy_from_slice(&message[..at.index(message.len())]);
                prop_assert_eq!(parser.parse(cut), Err(Malformed));
                prop_assert!(parser.parse(message.into()).is_ok());
            }
        }

        #[test]
        fn a_damaged_message_is_an_error_or_a_whole_row(
            values in values(), which in 0..2_usize, at in any::<prop::sample::Index>(), byte in any::<u8>(),
        ) {
            let (mut parser, mut messages) = (Parser::default(), messages(&values));
            *at.get_mut(&mut messages[which]) = byte;
            for row in messages.into_iter().filter_map(|message| parser.parse(message.into()).ok()?) {
                prop_assert_eq!(row.values.len(), row.columns.len());
            }
        }
    }
}
