//! Failures of the outside world, typed by the response they need.

pub type Outcome<T> = Result<T, Fault>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum FaultKind {
    /// Nothing happened; try again later.
    Throttled,
    /// A timeout or a server error. A write may have landed, and only observing again will tell.
    Unknown,
    /// Someone else got there first, or the resource is busy.
    Conflict,
    NotFound,
    /// A person has to grant access.
    Denied,
    /// A person has to raise a limit.
    Quota,
    /// The same request will fail the same way.
    Invalid,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{operation}: {message}")]
pub struct Fault {
    pub kind: FaultKind,
    /// The call, with the resource that it was about.
    pub operation: String,
    pub message: String,
}

impl Fault {
    pub fn new(kind: FaultKind, operation: impl Into<String>, message: impl ToString) -> Fault {
        Fault { kind, operation: operation.into(), message: message.to_string() }
    }

    pub fn is_transient(&self) -> bool {
        matches!(self.kind, FaultKind::Throttled | FaultKind::Unknown | FaultKind::Conflict)
    }

    /// Turns one expected kind of fault into `None`.
    pub fn allow<T>(kind: FaultKind, outcome: Outcome<T>) -> Outcome<Option<T>> {
        match outcome {
            Err(fault) if fault.kind == kind => Ok(None),
            other => other.map(Some),
        }
    }
}
