//! The store through its public interface, on a local folder and on a real MinIO.

/// Makes two tests of each `async fn(Bed)` that it names.
macro_rules! on_each_backend {
    ($($rule:ident),+ $(,)?) => {
        mod folder {
            $(#[tokio::test]
            async fn $rule() {
                super::$rule(crate::bed::Bed::folder()).await;
            })+
        }
        mod minio {
            $(#[tokio::test]
            async fn $rule() {
                super::$rule(crate::bed::Bed::minio()).await;
            })+
        }
    };
}

mod bed;
mod minio;
mod spy;

mod cache;
mod collection;
mod costs;
mod damage;
mod histories;
mod images;
mod outages;
mod sample;
