version: "2"

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - durationcheck
    - errname
    - errorlint
    - fatcontext
    - gocheckcompilerdirectives
    - intrange
    - misspell
    - nilnesserr
    - nolintlint
    - rowserrcheck
    - sloglint
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      exclude-functions:
        - (*database/sql.Tx).Rollback # deferred, and harmless after a commit
    misspell:
      mode: restricted # comments only: strings quote other programs
    nolintlint:
      require-explanation: true
      require-specific: true
    sloglint:
      no-global: all # loggers are injected
      no-mixed-args: false
  exclusions:
    presets:
      - std-error-handling # Close, Remove and printing
    rules:
      - path: _test\.go
        linters: [bodyclose, errcheck]
      # The stand-ins word their errors as the real tools do.
      - path: test/standin/
        text: ST1005

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
