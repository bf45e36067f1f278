version: "2"
linters:
  default: standard
  enable: [bodyclose, errorlint, gocritic, gocyclo, lll, misspell, nolintlint, revive, rowserrcheck, unconvert, unparam]
  settings:
    gocyclo:
      min-complexity: 20
    gocritic:
      enabled-checks: [initClause]
    lll:
      line-length: 120
      tab-width: 4
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/ginshield/ginshield]
