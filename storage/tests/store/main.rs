//! The store through its public interface, on a local directory and on a real MinIO.

/// Makes two tests of each `async fn(Fixture)` that it names.
macro_rules! on_each_backend {
    ($($rule:ident),+ $(,)?) => {
        mod local_dir {
            $(#[tokio::test]
            async fn $rule() {
                super::$rule(crate::fixture::Fixture::local_dir()).await;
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
mod minio;
mod mock;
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
