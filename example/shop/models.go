package shop

// Product is what the shop sells.
type Product struct {
	ID       int64  `json:"id"`
	SKU      string `json:"sku" gorm:"uniqueIndex;not null"`
	Name     string `json:"name"`
	Category string `json:"category" gorm:"index"`
	Price    int64  `json:"price"`
	Stock    int64  `json:"stock"`
}

// Details is a product with its brand and tags.
type Details struct {
	Product
	BrandID *int64 `json:"-"`
	Brand   *Brand `json:"brand" gorm:"constraint:-"` // no foreign key: SQLite would have to copy the table to add one
	Tags    []Tag  `json:"tags" gorm:"many2many:product_tags;joinForeignKey:ProductID;constraint:OnDelete:CASCADE"`
}

// TableName tells GORM that the fields of Details are further columns of the products table.
func (Details) TableName() string { return "products" }

// Brand makes products.
type Brand struct {
	ID   int64  `json:"id"`
	Name string `json:"name"`
}

// Tag is many-to-many with products.
type Tag struct {
	ID   int64  `json:"id"`
	Name string `json:"name"`
}

// Author is a user who has written a review, or chosen a name.
type Author struct {
	ID   int64  `json:"-"`
	Name string `json:"name"`
}

// Review is a user's text about a product. The database deletes it with its product.
type Review struct {
	ID        int64    `json:"id"`
	ProductID int64    `json:"-" gorm:"index"`
	Product   *Product `json:"-" gorm:"constraint:OnDelete:CASCADE"`
	AuthorID  int64    `json:"-"`
	Author    *Author  `json:"author,omitempty"`
	Text      string   `json:"text"`
}
