package cacheaside

import (
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
	"sync"

	"github.com/ginshield/ginshield/internal/keytext"
)

// thisBuild returns a digest of the running executable. It goes into the names of the entries that the
// program's own code has computed, since a deploy can change what a loader returns without changing its name
// or type. A process that cannot read its executable gets a random digest, and so shares no such entries.
var thisBuild = sync.OnceValue(func() string {
	digest, err := digestExecutable()
	if err != nil {
		return keytext.Random()
	}
	return digest
})

func digestExecutable() (string, error) {
	path, err := os.Executable()
	if err != nil {
		return "", err
	}
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	return hex.EncodeToString(hash.Sum(nil)), err
}
