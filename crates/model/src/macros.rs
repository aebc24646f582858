//! Declares the API's types, so that each gets the same derives.

/// What the API returns. Unknown fields are ignored, so a client outlives an upgrade of the scheduler.
macro_rules! outputs {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $item
    )*};
}

/// What the API takes. Unknown fields are refused, since a misspelt limit must not be dropped.
macro_rules! inputs {
    ($($item:item)*) => {$(
        outputs! {
            #[serde(deny_unknown_fields)]
            $item
        }
    )*};
}

/// Inputs that people write as files. They are shown as written, without the fields that were left out.
macro_rules! files {
    ($($item:item)*) => {$(
        #[serde_with::skip_serializing_none]
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        $item
    )*};
}

/// An enum whose values are words, the same in the API, the database and the CLI. The first is the default.
macro_rules! words {
    ($(#[$meta:meta])* pub enum $name:ident { $first:ident = $first_word:literal, $($variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        pub enum $name {
            #[default]
            #[serde(rename = $first_word)]
            $first,
            $(#[serde(rename = $word)] $variant,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[Self::$first, $(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    Self::$first => $first_word,
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                let found = Self::ALL.iter().copied().find(|value| value.as_str().eq_ignore_ascii_case(text));
                found.ok_or_else(|| $crate::Error::invalid(format!("`{text}` is not one of: {}", [$first_word, $($word),*].join(", "))))
            }
        }
    };
}

/// Declares operations. From each come a REST route, its OpenAPI entry, a GraphQL field and a typed
/// client call. A field named in the path goes there, `input` is the body, and the rest are the query.
macro_rules! operations {
    ($(
        $(#[doc = $doc:literal])+
        $name:ident $field:literal $method:ident $path:literal $action:literal { $($fields:tt)* } -> $output:ty;
    )*) => {$(
        inputs! {
            $(#[doc = $doc])+
            pub struct $name { $($fields)* }
        }

        impl $crate::Operation for $name {
            type Output = $output;
            const ROUTE: $crate::Route =
                $crate::Route { name: $field, method: $crate::Method::$method, path: $path, action: $action };
        }
    )*};
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    /// These are stored, and the release before refuses a field that it does not know, even as null. So a new
    /// one needs `skip_serializing_if`. The present ones must stay as they are, since approvals hold their digests.
    #[test]
    fn a_stored_input_gains_no_field_that_is_written_when_unused() {
        let stored = [
            json!(crate::jobs::JobSpec::default()),
            json!(crate::crons::CronSpec::default()),
            json!(crate::access::Scope::default()),
        ];
        assert_eq!(stored.map(|value| value.as_object().unwrap().len()), [11, 11, 6]);
    }
}
