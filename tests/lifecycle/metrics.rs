//! `GET /metrics`.
