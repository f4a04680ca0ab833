---
dependencies:
  - role: coppice
