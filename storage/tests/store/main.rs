//! The store through its public interface, on a local directory, SeaweedFS and MinIO.

/// Makes three tests of each `async fn(Fixture)` that it names.
macro_rules! on_each_backend {
    ($($rule:ident),+ $(,)?) => {
        mod local_dir {
            $(#[tokio::test]
            async fn $rule() {
                super::$rule(crate::fixture::Fixture::local_dir()).await;
            })+
        }
        mod seaweedfs {
            $(#[tokio::test]
            async fn $rule() {
                super::$rule(crate::fixture::Fixture::seaweedfs()).await;
            })+
        }
        mod minio {
            $(#[tokio::test]
            async fn $rule() {
                super::$rule(crate::fixture::Fixture::minio()).await;
            })+
        }
    };
}

mod fixture;
mod mock;
mod servers;
mod spy;

mod cache;
mod collection;
mod costs;
mod credentials;
mod damage;
mod histories;
mod images;
mod listing;
mod outages;
mod probes;
mod sample;
mod sharing;
