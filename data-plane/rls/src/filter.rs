//! The grammar of a binding's `filter`. What it means for a table is decided in `condition`.
//!
//! A filter is conditions joined by commas, as `column=not.operator.value`. `or=(…)` and `and=(…)`
//! hold more of them in PostgREST's spelling, as `column.operator.value` or `and(…)`.

use belfry_postgres::json::unquote;

const MAX_CONDITIONS: usize = 200;

/// Of `or` and `and` inside each other.
const MAX_DEPTH: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Tree<T> {
    Leaf(T),
    Group { is_or: bool, is_negated: bool, parts: Vec<Self> },
}

pub type Filter = Tree<Condition>;

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// As written, with its JSON path if it has one.
    pub column: String,
    pub is_negated: bool,
    pub operator: Operator,
    /// For `in`, an array literal.
    pub value: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Eq,
    Neq,
    Lt,
    Lte,
    Gt,
    Gte,
    In,
    Like,
    Ilike,
    Is,
    Match,
    Imatch,
    IsDistinct,
    Contains,
    ContainedIn,
    Overlaps,
}

/// Each with its name in a filter, and the SQL operator that it rests on.
const OPERATORS: [(Operator, &str, &str); 16] = [
    (Operator::Eq, "eq", "="),
    (Operator::Neq, "neq", "<>"),
    (Operator::Lt, "lt", "<"),
    (Operator::Lte, "lte", "<="),
    (Operator::Gt, "gt", ">"),
    (Operator::Gte, "gte", ">="),
    (Operator::In, "in", "="),
    (Operator::Like, "like", "~~"),
    (Operator::Ilike, "ilike", "~~*"),
    (Operator::Is, "is", "is"),
    (Operator::Match, "match", "~"),
    (Operator::Imatch, "imatch", "~*"),
    (Operator::IsDistinct, "isdistinct", "="),
    (Operator::Contains, "cs", "@>"),
    (Operator::ContainedIn, "cd", "<@"),
    (Operator::Overlaps, "ov", "&&"),
];

impl Operator {
    fn named(name: &str) -> Option<Self> {
        OPERATORS.iter().find(|(_, own, _)| *own == name).map(|&(operator, ..)| operator)
    }

    pub fn name(self) -> &'static str {
        OPERATORS[self as usize].1
    }

    pub fn sql(self) -> &'static str {
        OPERATORS[self as usize].2
    }

    pub(crate) fn is_pattern(self) -> bool {
        matches!(self, Self::Like | Self::Ilike | Self::Match | Self::Imatch)
    }

    /// Its value is an array, a range or JSON.
    pub fn takes_collection(self) -> bool {
        matches!(self, Self::Contains | Self::ContainedIn | Self::Overlaps)
    }
}

impl<T> Tree<T> {
    pub fn leaves(&self) -> Vec<&T> {
        match self {
            Self::Leaf(leaf) => vec![leaf],
            Self::Group { parts, .. } => parts.iter().flat_map(Self::leaves).collect(),
        }
    }

    /// Visits the leaves in their order.
    pub fn map<U>(&self, convert: &mut impl FnMut(&T) -> U) -> Tree<U> {
        match self {
            Self::Leaf(leaf) => Tree::Leaf(convert(leaf)),
            &Self::Group { is_or, is_negated, ref parts } => Tree::Group {
                is_or,
                is_negated,
                parts: parts.iter().map(|part| part.map(convert)).collect(),
            },
        }
    }
}

impl Filter {
    /// `None` for a blank one. The error is the reason that clients are given.
    pub fn parse(text: &str) -> Result<Option<Self>, String> {
        if text.trim().is_empty() {
            return Ok(None);
        }
        let filter = Self::Group { is_or: false, is_negated: false, parts: parse_parts(text, 0)? };
        if filter.leaves().len() > MAX_CONDITIONS {
            return Err(format!("filter must not have over {MAX_CONDITIONS} conditions"));
        }
        Ok(Some(filter))
    }
}

fn parse_parts(text: &str, depth: usize) -> Result<Vec<Filter>, String> {
    if depth > MAX_DEPTH {
        return Err(format!("`or` and `and` must not be nested over {MAX_DEPTH} deep"));
    }
    let separator = if depth == 0 { '=' } else { '.' };
    let parts: Vec<_> = split(text, separator).into_iter().map(str::trim).collect();
    if parts.contains(&"") {
        return Err("filter must not contain empty segments (check for extra commas)".into());
    }
    let parse = |part| match group(part, if depth == 0 { "=(" } else { "(" }) {
        Some((is_or, is_negated, inside)) => {
            let inside =
                inside.strip_suffix(')').ok_or("`or` and `and` must end with a parenthesis")?;
            Ok(Tree::Group { is_or, is_negated, parts: parse_parts(inside, depth + 1)? })
        }
        None => condition(part, separator).map(Tree::Leaf),
    };
    parts.into_iter().map(parse).collect()
}

/// Whether it is an `or`, whether it is negated, and what follows its opening parenthesis.
fn group<'a>(part: &'a str, opening: &str) -> Option<(bool, bool, &'a str)> {
    let (is_negated, part) = without_not(part);
    let rest = part.strip_prefix("or").or(part.strip_prefix("and"))?;
    Some((part.starts_with("or"), is_negated, rest.strip_prefix(opening)?))
}

fn without_not(text: &str) -> (bool, &str) {
    text.strip_prefix("not.").map_or((false, text), |rest| (true, rest))
}

fn condition(part: &str, separator: char) -> Result<Condition, String> {
    let (column, rest) = part.split_once(separator).ok_or_else(|| format!("{:?}", [part]))?;
    let (is_negated, rest) = without_not(rest);
    let (name, value) = rest.split_once('.').ok_or_else(|| format!("{:?}", [rest]))?;
    let operator = Operator::named(name).ok_or_else(|| format!("{:?}", [name, value]))?;
    let value = if operator == Operator::In {
        let inside = value.strip_prefix('(').and_then(|value| value.strip_suffix(')'));
        format!("{{{}}}", inside.ok_or("`in` filter value must be wrapped by parentheses")?)
    } else {
        unquote(value)
            .filter(|(_, after)| after.is_empty())
            .map_or(value.into(), |(inside, _)| inside)
    };
    Ok(Condition { column: column.into(), is_negated, operator, value })
}

/// At the commas outside parentheses, quotes, and the brackets of a collection.
fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut parts, mut start, mut previous) = (Vec::new(), 0, ' ');
    let (mut depth, mut dots, mut is_quoted, mut is_collection) = (0_usize, 0, false, false);
    let mut characters = text.char_indices();
    while let Some((index, character)) = characters.next() {
        match character {
            '\\' if is_quoted => drop(characters.next()),
            '"' if is_quoted => is_quoted = false,
            _ if is_quoted => {}
            '"' => {
                is_quoted =
                    is_collection || matches!(previous, '.' | '(') || previous == ',' && depth > 0
            }
            '(' | '{' | '[' => {
                // An operator stands within a part's first few dots, which keeps this linear.
                is_collection |= depth == 0
                    && previous == '.'
                    && dots <= 3
                    && expects_collection(&text[start..index], separator);
                depth += usize::from(is_collection || character == '(');
            }
            ')' | '}' | ']' if is_collection || character == ')' => {
                depth = depth.saturating_sub(1);
                is_collection &= depth > 0;
            }
            '.' => dots += 1,
            ',' if depth == 0 => {
                parts.push(&text[start..index]);
                (start, dots) = (index + 1, 0);
            }
            _ => {}
        }
        previous = character;
    }
    parts.push(&text[start..]);
    parts
}

/// Whether `start` is a condition up to its value, with an operator that takes a collection.
fn expects_collection(start: &str, separator: char) -> bool {
    let name =
        start.split_once(separator).and_then(|(_, rest)| without_not(rest).1.strip_suffix('.'));
    name.and_then(Operator::named).is_some_and(Operator::takes_collection)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use belfry_testing::seeded;

    fn shown(filter: &Filter) -> String {
        let not = |is_negated: &bool| if *is_negated { "!" } else { "" };
        match filter {
            Tree::Leaf(Condition { column, is_negated, operator, value }) => {
                format!("{column} {}{} <{value}>", not(is_negated), operator.name())
            }
            Tree::Group { is_or, is_negated, parts } => {
                let parts: Vec<_> = parts.iter().map(shown).collect();
                format!("{}({})", not(is_negated), parts.join(if *is_or { " | " } else { " & " }))
            }
        }
    }

    fn parsed(text: &str) -> Result<String, String> {
        Filter::parse(text).map(|filter| shown(&filter.unwrap()))
    }

    #[test]
    fn operators_are_listed_in_their_own_order() {
        for (index, (operator, ..)) in OPERATORS.into_iter().enumerate() {
            assert_eq!(operator as usize, index);
        }
    }

    #[test]
    fn groups_and_collections_keep_their_commas() {
        for (text, expected) in [
            (
                "or=(a.eq.1,not.and(b.in.(1,2),c.not.cs.{x,y})),d=gt.1",
                "((a eq <1> | !(b in <{1,2}> & c !cs <{x,y}>)) & d gt <1>)",
            ),
            (r#"not.or=(a.eq."x,)",d->>k.is.null)"#, "(!(a eq <x,)> | d->>k is <null>))"),
            (
                r#"d=cs.{"a":"},","b":[1,2]},r=ov.[1,5)"#,
                r#"(d cs <{"a":"},","b":[1,2]}> & r ov <[1,5)>)"#,
            ),
            ("or=eq.1,v=eq.{a,w=eq.b}", "(or eq <1> & v eq <{a> & w eq <b}>)"),
        ] {
            assert_eq!(parsed(text).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn depth_and_size_have_limits() {
        let nested = |depth| format!("or=({}a.eq.1{}", "and(".repeat(depth - 1), ")".repeat(depth));
        assert!(parsed(&nested(MAX_DEPTH)).is_ok());
        assert!(parsed(&nested(MAX_DEPTH + 1)).unwrap_err().contains("nested over 8"));
        assert!(parsed(&["a=eq.1"; MAX_CONDITIONS].join(",")).is_ok());
        assert!(
            parsed(&["a=eq.1"; MAX_CONDITIONS + 1].join(",")).unwrap_err().contains("over 200")
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_quoted_value_comes_through_whole(value in r#"[,()"\\{}. =aé]{0,10}"#) {
            let quoted = format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\""));
            let expected = format!("(v eq <{value}> & (w cs <{value}> | x is <null>))");
            prop_assert_eq!(parsed(&format!("v=eq.{quoted},or=(w.cs.{quoted},x.is.null)")), Ok(expected));
        }
    }
}
