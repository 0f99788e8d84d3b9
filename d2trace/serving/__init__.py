"""An artifact behind HTTP: d2trace's own server, and a repository for Triton."""
