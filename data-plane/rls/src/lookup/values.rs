//! The values that a lookup can compare: columns, and what is the same for all of a token's rows.

use sqlparser::ast::DataType;

use crate::definitions::Type;
use crate::table::types;

/// Types within which values are equal exactly if their texts are, and the claims' own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Bool,
    Integer,
    Text,
    Uuid,
    Enum,
    Json,
}

#[derive(Clone, Debug)]
pub(super) enum Value {
    Column(Column),
    Literal(Literal),
    Claim(Claim),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source {
    /// The version that is being checked.
    Row,
    /// One of the tables that the policy names, by the order in which they were met.
    Table(usize),
}

#[derive(Clone, Debug)]
pub(super) struct Column {
    pub source: Source,
    pub name: String,
    /// After the cast, if there is one.
    pub kind: Kind,
    pub is_cast_to_text: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Literal {
    pub text: String,
    /// `None` takes the type of what it is compared with.
    pub kind: Option<Kind>,
}

/// An expression of the claims alone.
#[derive(Clone, Debug)]
pub(super) struct Claim {
    /// It names nothing but Postgres's own functions and types.
    pub sql: String,
    pub kind: Kind,
}

/// A type that a value can be cast to and stay comparable.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub kind: Kind,
    /// `None` for an enum.
    sql: Option<&'static str>,
}

impl Target {
    pub(super) fn of_type(Type(id, is_enum): Type) -> Option<Self> {
        let (kind, sql) = match id {
            types::BOOL => (Kind::Bool, "pg_catalog.bool"),
            types::INT2 | types::INT4 | types::INT8 => (Kind::Integer, "pg_catalog.int8"),
            types::TEXT | types::VARCHAR => (Kind::Text, "pg_catalog.text"),
            types::UUID => (Kind::Uuid, "pg_catalog.uuid"),
            types::JSON => (Kind::Json, "pg_catalog.json"),
            types::JSONB => (Kind::Json, "pg_catalog.jsonb"),
            _ => return is_enum.then_some(Self { kind: Kind::Enum, sql: None }),
        };
        Some(Self { kind, sql: Some(sql) })
    }

    /// A type of the tenant's own counts as an enum, which only an enum's column is compared with.
    pub(super) fn of_cast(to: &DataType) -> Option<Self> {
        use DataType::*;
        let id = match to {
            Bool | Boolean => types::BOOL,
            SmallInt(None) | Int2(None) | Int(None) | Integer(None) | Int4(None) => types::INT8,
            BigInt(None) | Int8(None) => types::INT8,
            Text | Varchar(None) | CharacterVarying(None) => types::TEXT,
            Uuid => types::UUID,
            JSON => types::JSON,
            JSONB => types::JSONB,
            Custom(_, modifiers) if modifiers.is_empty() => return Self::of_type(Type(0, true)),
            _ => return None,
        };
        Self::of_type(Type(id, false))
    }
}

impl Value {
    pub(super) fn kind(&self) -> Option<Kind> {
        match self {
            Self::Column(Column { kind, .. }) | Self::Claim(Claim { kind, .. }) => Some(*kind),
            Self::Literal(literal) => literal.kind,
        }
    }

    /// Whether Postgres compares the two by the plain equality of one kind.
    pub(super) fn compares_with(&self, other: &Self) -> bool {
        match (self.kind(), other.kind()) {
            (Some(Kind::Json), _) | (_, Some(Kind::Json)) | (None, None) => false,
            (Some(own), Some(other)) => own == other,
            _ => true,
        }
    }

    pub(super) fn cast(self, to: Target) -> Option<Self> {
        Some(match self {
            Self::Column(column) if column.kind == to.kind && to.kind != Kind::Enum => {
                Self::Column(column)
            }
            Self::Column(column) if to.kind == Kind::Text => {
                Self::Column(Column { kind: Kind::Text, is_cast_to_text: true, ..column })
            }
            Self::Literal(Literal { text, kind }) if kind.is_none_or(|it| it == to.kind) => {
                Self::Literal(Literal { text, kind: Some(to.kind) })
            }
            Self::Claim(Claim { sql, .. }) => {
                Self::Claim(Claim { sql: format!("({sql})::{}", to.sql?), kind: to.kind })
            }
            _ => return None,
        })
    }

    /// As a parameter or a result of that type, where Postgres converts without being asked.
    pub(super) fn passed_as(self, to: Target) -> Option<Self> {
        match self.kind() {
            None => self.cast(to),
            Some(Kind::Json) if to.kind == Kind::Json => self.cast(to),
            Some(kind) => (kind == to.kind).then_some(self),
        }
    }

    /// Unless it is a column.
    pub(super) fn constant_sql(&self) -> Option<String> {
        match self {
            Self::Column(_) => None,
            Self::Claim(claim) => Some(claim.sql.clone()),
            Self::Literal(literal) => Some(match literal.kind {
                None | Some(Kind::Json) => literal.sql(),
                Some(Kind::Bool) => format!("{}::pg_catalog.bool", literal.sql()),
                Some(Kind::Integer) => format!("{}::pg_catalog.int4", literal.sql()),
                Some(Kind::Text) => format!("{}::pg_catalog.text", literal.sql()),
                Some(Kind::Uuid) => format!("{}::pg_catalog.uuid", literal.sql()),
                Some(Kind::Enum) => return None,
            }),
        }
    }
}

impl Literal {
    /// What a backslash means depends on a setting.
    pub(super) fn new(text: &str, kind: Option<Kind>) -> Option<Self> {
        (!text.contains('\\')).then(|| Self { text: text.to_owned(), kind })
    }

    pub(super) fn of_bool(truth: bool) -> Self {
        Self { text: truth.to_string(), kind: Some(Kind::Bool) }
    }

    pub(super) fn is_bool(&self, truth: bool) -> bool {
        self.kind == Some(Kind::Bool) && self.text == truth.to_string()
    }

    /// Without its type.
    pub(super) fn sql(&self) -> String {
        format!("'{}'", self.text.replace('\'', "''"))
    }
}
