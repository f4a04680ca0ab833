//! Container images and Dockerfiles.
