mod hosts;
mod job;
mod jobs;
mod run;
mod sign_in;

pub use hosts::HostsPage;
pub use job::JobPage;
pub use jobs::JobsPage;
pub use run::RunPage;
pub use sign_in::SignInPage;
