//! The one error type, sorted by what the caller can do about it.

pub type Result<T, E = Error> = std::result::Result<T, E>;

words! {
    pub enum ErrorKind {
        Internal = "internal",
        Invalid = "invalid",
        Unauthenticated = "unauthenticated",
        Forbidden = "forbidden",
        NotFound = "not_found",
        Conflict = "conflict",
        TooLarge = "too_large",
        TooMany = "too_many",
        Unavailable = "unavailable",
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

macro_rules! kinds {
    ($($kind:ident $constructor:ident $status:literal $title:literal,)*) => {
        impl Error {
            $(pub fn $constructor(message: impl Into<String>) -> Self {
                Self { kind: ErrorKind::$kind, message: message.into() }
            })*
        }

        impl ErrorKind {
            pub fn status_and_title(self) -> (u16, &'static str) {
                match self { $(Self::$kind => ($status, $title),)* }
            }
        }
    };
}

kinds! {
    Invalid invalid 400 "Bad Request",
    Unauthenticated unauthenticated 401 "Unauthorized",
    Forbidden forbidden 403 "Forbidden",
    NotFound not_found 404 "Not Found",
    Conflict conflict 409 "Conflict",
    TooLarge too_large 413 "Content Too Large",
    TooMany too_many 429 "Too Many Requests",
    Internal internal 500 "Internal Server Error",
    Unavailable unavailable 503 "Service Unavailable",
}

outputs! {
    /// An RFC 9457 problem document.
    pub struct Problem {
        pub r#type: String,
        pub title: String,
        pub status: u16,
        pub detail: String,
        pub code: ErrorKind,
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (status, title) = error.kind.status_and_title();
        Self {
            r#type: "about:blank".into(),
            title: title.into(),
            status,
            detail: error.message,
            code: error.kind,
        }
    }
}

impl Error {
    /// Reads the body of a failed response, which may come from a proxy instead of a scheduler.
    pub fn from_response(status: u16, body: &[u8]) -> Self {
        match serde_json::from_slice::<Problem>(body) {
            Ok(problem) => Self { kind: problem.code, message: problem.detail },
            Err(_) => {
                Self::unavailable(format!("the server answered {status}, and not as a Drover scheduler does"))
            }
        }
    }
}
