package blocklist

import (
	"errors"
	"regexp"
	"strings"

	"github.com/gaissmai/bart"
	"go4.org/netipx"

	"github.com/ginshield/ginshield/internal/ipset"
)

var (
	// startsNginx matches a line that has a deny or an allow directive, or that opens a block.
	startsNginx = regexp.MustCompile(`^([a-z_]+\b[^#,]*[;{]\s*)?(deny|allow)\s+[^\s;]+\s*;` +
		`|^[a-z_]+\b[^#,;]*\{(\s*#|$|\s[^}]*;$)`)
	// nginxToken matches a comment, a quoted word, a bare word, or else one character.
	nginxToken = regexp.MustCompile(`#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\s;{}"'][^\s;{}]*|\S`)

	errNoSemicolon = errors.New("a directive must end in a semicolon, and deny and allow take one address or CIDR")
)

// nginxReader bans what the deny directives of a configuration name, and passes over the other directives.
type nginxReader struct {
	found   *collector
	allowed bart.Lite // the networks of the allow directives so far

	// The directive that is being read, which may span lines.
	start Line
	name  string
	last  string // its last argument
	count int    // the number of its arguments
}

// read splits a line into tokens, and adds them to the directive that is being read.
func (n *nginxReader) read(line Line) error {
	for i, token := range nginxToken.FindAllString(line.Text, -1) {
		switch {
		case token[0] == '#':
		case token == `"` || token == "'":
			return errors.New("a quote is not closed on its line")
		case token == ";" || token == "{" || token == "}":
			if err := n.endDirective(token); err != nil {
				return err
			}
			n.name, n.count = "", 0
		case n.name == "" && likeAddress(token):
			return errors.New("the list began as nginx's configuration, and this address is in no deny directive")
		case n.name == "":
			n.start = line
			n.name = strings.ToLower(token)
		case i == 0 && isAccessRule(token):
			return errors.New("the directive before it does not end in a semicolon")
		default:
			n.last = strings.Trim(token, `"'`)
			n.count++
		}
	}
	return nil
}

func isAccessRule(name string) bool { return name == "deny" || name == "allow" }

// endDirective acts on the directive that the token end has closed: it collects the network of a
// deny, and remembers that of an allow.
func (n *nginxReader) endDirective(end string) error {
	switch {
	case !isAccessRule(n.name):
		return nil
	case n.count != 1 || end != ";":
		return errNoSemicolon
	case n.last == "unix:", n.last == "all" && n.name == "allow":
		return nil
	}
	network, err := ipset.ParseNetwork(n.last)
	switch {
	case n.name == "deny" && (n.last == "all" || network.Bits() == 0):
		return errors.New("it would ban everyone: take it out of the list")
	case err != nil:
		return err
	case n.name == "allow":
		n.allowed.Insert(network)
		if n.allowed.Size() > n.found.maxEntries {
			return ErrTooLarge
		}
		return nil
	case n.allowed.OverlapsPrefix(network): // nginx goes by the first rule that matches
		return errors.New("it would ban an address that an earlier line allows: move that line to the allowlist")
	}
	return n.found.add(entry{span: netipx.RangeOfPrefix(network)}, n.start)
}

// finish refuses a configuration that ends inside a directive, or that bans nothing.
func (n *nginxReader) finish() error {
	switch {
	case n.name != "":
		return n.start.refuse(errNoSemicolon)
	case n.found.isEmpty():
		return errors.New("the list is nginx's configuration, and has no deny directive with an address")
	}
	return nil
}
